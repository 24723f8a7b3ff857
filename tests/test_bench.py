"""The benchmark runs and adds up. What its figures come to is no test's business."""

import json
from contextlib import nullcontext

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from tests.support import small
from tests.support.server import run_command
from triton_omni.bench import limits
from triton_omni.bench.measures import MEASURES
from triton_omni.bench.memory import MemoryWatch
from triton_omni.bench.models import BAGEL_7B
from triton_omni.bench.report import Figure
from triton_omni.bench.subject import Subject
from triton_omni.cli.bench import bench
from triton_omni.settings import parse_settings


def test_the_command_prints_a_table_and_writes_json_and_a_plot(small_checkpoint, tmp_path):
    flags = ["--only", "decode", "--only", "weights", "--tokens", 4, "--repeats", 1]
    done = run_command("bench", "--model", small_checkpoint, "--out", tmp_path / "new", *flags)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "new/bench.json").read_bytes())
    assert report["setup"]["width"] == small.CONFIG.transformer.width
    assert all(figure["name"] in done.stdout for figure in report["figures"])

    rates = {load["clients"]: load["tokens_a_second"] for load in report["loads"]}
    assert list(rates) == [1, 2, 4, 8, 16]
    assert report["figures"][0]["ratio"] == pytest.approx(rates[16] / rates[1])
    assert 42 < report["figures"][-1]["value"] <= 44  # the real model's weights, in GB
    assert (40, 80, 220) in {color for _, color in Image.open(tmp_path / "new/bench.png").getcolors(1 << 16)}


@pytest.mark.parametrize("name", sorted(MEASURES.keys() - {"decode", "weights"}))
def test_every_other_measure_gives_a_ratio(name, small_checkpoint, small_server):
    served = []

    def serve(settings):
        served.append(settings.quantize)
        return nullcontext(small_server.client)

    settings = parse_settings({"model": str(small_checkpoint), "dtype": "float32", "device": "cpu"})
    figures = list(MEASURES[name](Subject(small.CONFIG, settings, serve, repeats=1, tokens=4)))
    assert figures
    assert all(isinstance(figure, Figure) and figure.name in str(figure) for figure in figures)
    if name != "memory":  # a server that is not fresh may need none
        assert all(figure.ratio > 0 for figure in figures)
    assert ("int8" in served) == (name == "step-cache")


def test_the_command_offers_every_measure():
    (only,) = (option for option in bench.params if option.name == "only")
    assert list(only.type.choices) == list(MEASURES)


def test_one_expert_has_its_published_size():
    assert round(limits.projection_flops(BAGEL_7B.transformer) / 2e9, 1) == 6.5  # Qwen2.5-7B, less embeddings


def test_memory_that_is_taken_for_a_moment_is_seen(monkeypatch):
    readings = iter([100, 100, 900])
    monkeypatch.setattr(MemoryWatch, "_taken", lambda self: next(readings, 200))
    watch = MemoryWatch(torch.device("cpu"))

    def until_the_peak_is_over():
        while readings.__length_hint__():
            pass

    assert watch.peak_during(until_the_peak_is_over) == 800


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--url", "127.0.0.1:1"], "--url does not go with timing"),
        (["--step-cache", "0.5"], "--step-cache does not go with timing"),
        (["--quality", "--only", "share"], "--only does not go with --quality"),
        (["--model", "x", "--layers", "3"], "--layers does not go with --model"),
        (["--out", __file__], "cannot write to"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(flags, named):
    result = CliRunner().invoke(bench, flags)
    assert result.exit_code
    assert named in result.output + str(result.exception)
