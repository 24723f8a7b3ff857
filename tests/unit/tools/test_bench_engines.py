"""`bench engines` against stand-in servers whose speeds and answers are known."""

import sys
import threading
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tests.support import reference, small
from triton_omni import SetupError
from triton_omni.cli.bench import bench
from triton_omni.settings import parse_settings
from triton_omni.tools.bench.engines import engines
from triton_omni.tools.bench.target import BenchTarget


class StandInServers:
    """A token is a digit. trtllm is twice as fast, and its third token differs if it is sampled."""

    def __init__(self):
        self.now, self.asked, self._lock = 0.0, {}, threading.Lock()

    def serve(self, settings):
        self._engine, self.asked[settings.ar_engine] = settings.ar_engine, []
        return nullcontext(self)

    def generate(self, text, *, max_tokens, seed, temperature=0, **_):
        with self._lock:
            self.asked[self._engine].append((text, seed, temperature))
            self.now += max_tokens / (200 if self._engine == "trtllm" else 100)
        third = "0" if temperature and self._engine == "trtllm" else "7"
        answer = f"77{third}".ljust(max_tokens, "7")
        return SimpleNamespace(text=answer, info={"usage": {"completion_tokens": max_tokens}})


@pytest.fixture
def compare(monkeypatch):
    def compare(seed, **settings):
        servers = StandInServers()
        monkeypatch.setattr(
            "triton_omni.tools.bench.target.time", SimpleNamespace(perf_counter=lambda: servers.now)
        )
        settings = parse_settings({"model": str(reference.CHECKPOINT), **settings})
        figures = list(engines(BenchTarget(small.CONFIG, settings, servers.serve, repeats=2, tokens=8), seed))
        return figures, {engine: sorted(asked) for engine, asked in servers.asked.items()}

    return compare


def test_the_figures_follow_from_the_times_and_the_answers(compare):
    figures, _ = compare(0, max_requests=20)
    assert {figure.name: (round(figure.value), round(figure.baseline)) for figure in figures} == {
        "trtllm over pytorch, 1 at once, greedy": (200, 100),
        "trtllm over pytorch, 16 at once, greedy": (200, 100),
        "trtllm over pytorch, 20 at once, greedy": (200, 100),
        "trtllm over pytorch, 16 at once, sampled": (200, 100),
        "trtllm over pytorch, 4 at once, with a picture": (200, 100),
        "Greedy answers that are the same": (82, 82),
        "Greedy tokens before an answer's first difference": (82 * 8, 82 * 8),
        "Sampled answers that are the same": (0, 32),
        "Sampled tokens before an answer's first difference": (32 * 2, 32 * 8),
    }


def test_both_engines_get_the_same_prompts_which_the_seed_chooses(compare):
    first, again, other = (compare(seed, max_requests=2)[1] for seed in (1, 1, 2))
    assert first["trtllm"] == first["pytorch"] == again["pytorch"]
    prompts = [text for text, *_ in first["trtllm"] + other["trtllm"]]
    assert len(set(prompts)) == len(prompts) == 42


def test_a_missing_library_is_named_before_the_model_is_looked_for(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    result = CliRunner().invoke(bench, ["engines", "--model", tmp_path / "absent", "--out", tmp_path / "out"])
    assert isinstance(result.exception, SetupError)
    assert "needs TensorRT-LLM, which is not installed" in str(result.exception)
    assert list(tmp_path.iterdir()) == []


def test_random_weights_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", SimpleNamespace(__spec__=ModuleSpec("stand-in", None)))
    assert "bench engines needs --model" in CliRunner().invoke(bench, ["engines"]).output
