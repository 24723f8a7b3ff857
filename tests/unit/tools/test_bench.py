"""The benchmark runs and adds up. What its figures come to is no test's business."""

import json
from contextlib import nullcontext
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from tests.support import small
from tests.support.server import run_command
from triton_omni.bagel.layers.linear import Linear
from triton_omni.bagel.layers.packed import OneDnnLinear, PlainLinear
from triton_omni.bench import limits, measures
from triton_omni.bench.measures import MEASURES
from triton_omni.bench.memory import MemoryWatch
from triton_omni.bench.models import BAGEL_7B
from triton_omni.bench.report import Figure
from triton_omni.bench.subject import Subject
from triton_omni.cli.bench import bench
from triton_omni.kv import copies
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


@pytest.mark.parametrize(
    ("dtype", "bfloat16_rates", "best"),
    [("bfloat16", [1e9, 1e9], 4e9), ("bfloat16", [9e9, 8e9], 9e9), ("float32", [9e9, 8e9], 4e9)],
)
def test_a_share_is_of_the_best_rate_in_either_dtype(dtype, bfloat16_rates, best, monkeypatch):
    rates = {torch.bfloat16: iter(bfloat16_rates), torch.float32: iter([3e9, 4e9])}
    times = iter([0.5, 0.4, 0.25, 0.8])  # two rounds of two requests
    monkeypatch.setattr(measures, "linear_rate", lambda config, rows, device, dtype: next(rates[dtype]))
    monkeypatch.setattr(measures, "seconds", lambda work: next(times))
    monkeypatch.setattr(measures, "draw", lambda *_: None)
    settings = parse_settings({"dtype": dtype, "device": "cpu"})
    figures = measures.share(Subject(small.CONFIG, settings, nullcontext, repeats=2, tokens=4))
    weights = 2 * 128 * (256 + 128 + 3 * 200)
    flops = 2 * weights * (4 * 4 + 2) * 11  # tokens, passes
    assert [figure.ratio for figure in figures] == pytest.approx([flops / 0.25 / best, flops / 0.4 / best])


@pytest.mark.parametrize("winner", [(OneDnnLinear, 30), (OneDnnLinear, 10), (PlainLinear, 30)])
def test_the_rate_is_the_best_call_of_any_layout_and_size(winner, monkeypatch):
    now, seldom_fast = [0.0], cycle([0.02, 0.02, 0.001])

    def product(linear, rows):
        now[0] += len(rows) * (next(seldom_fast) if (type(linear), len(rows)) == winner else 0.01)

    monkeypatch.setattr(Linear, "product", product)
    monkeypatch.setattr(limits, "native_kernels", lambda *_: [OneDnnLinear, PlainLinear])
    monkeypatch.setattr(copies, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    rate = limits.linear_rate(small.CONFIG.transformer, 30, torch.device("cpu"), torch.float32)
    assert rate == pytest.approx(2 * 128 * 200 / 0.001)


def test_a_gpus_limit_leaves_out_launching_and_waiting(monkeypatch):
    clock = SimpleNamespace(host=0.0, gpu=0.0)

    def launch():
        clock.host += 0.001
        clock.gpu = max(clock.gpu, clock.host) + 0.003

    class Event:
        def __init__(self, **_):
            pass

        def record(self, stream):
            self.time = max(clock.gpu, clock.host)

        def synchronize(self):
            clock.host = self.time + 0.002

        def elapsed_time(self, later):
            return 1000 * (later.time - self.time)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    readings = limits._seconds_a_call(launch, torch.device("cuda"))
    assert (min(readings), max(readings)) == pytest.approx((0.003, 0.003))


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
