"""The benchmark runs against a real server."""

import json
import os
from contextlib import nullcontext

import pytest
import torch
from PIL import Image

from tests.support import small
from tests.support.server import run_command
from triton_omni.settings import parse_settings
from triton_omni.tools.bench import overload
from triton_omni.tools.bench.measures import MEASURES
from triton_omni.tools.bench.report import Measurement, write_report
from triton_omni.tools.bench.target import BenchTarget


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


@pytest.mark.parametrize("name", sorted(MEASURES.keys() - {"decode", "weights", "parallel", "overload"}))
def test_every_other_measure_gives_a_ratio(name, small_checkpoint, small_server):
    served = []

    def serve(settings):
        served.append(settings.quantize)
        return nullcontext(small_server.client)

    settings = parse_settings({"model": str(small_checkpoint), "dtype": "float32", "device": "cpu"})
    figures = list(MEASURES[name](BenchTarget(small.CONFIG, settings, serve, repeats=1, tokens=4)))
    assert figures
    assert all(isinstance(figure, Measurement) and figure.name in str(figure) for figure in figures)
    if name != "memory":  # a server that is not fresh may need none
        assert all(figure.ratio > 0 for figure in figures)
    assert ("int8" in served) == (name == "step-cache")


def test_parallel_compares_ranks_of_one_thread_and_gives_the_bytes_of_a_step(small_checkpoint, small_server):
    served, before = [], dict(os.environ)

    def serve(settings):
        served.append((settings.dit_device, settings.dit_parallel, os.environ["OMP_NUM_THREADS"]))
        return nullcontext(small_server.client)

    settings = parse_settings({"model": str(small_checkpoint), "device": "cpu"})
    speed, alone, exchanged = MEASURES["parallel"](
        BenchTarget(small.CONFIG, settings, serve, repeats=1, tokens=4)
    )
    assert alone.ratio > 0
    assert served == [(("cpu",), 1, "1"), (("cpu", "cpu"), 2, "1")]
    assert dict(os.environ) == before
    assert speed.ratio > 0
    assert 0.47 < exchanged.value <= 0.5  # GB, of which KV is 0.47


def test_parallel_on_a_single_gpu_times_nothing_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    target = BenchTarget(small.CONFIG, parse_settings({"device": "cuda"}), pytest.fail, repeats=1, tokens=4)
    (exchanged,) = MEASURES["parallel"](target)
    assert exchanged.unit == "GB"


def test_overload_is_measured_and_plotted(small_checkpoint, small_server, tmp_path, monkeypatch):
    for name, value in {"_STEPS": 12, "_SMALL_STEPS": 3, "_ALONE": 1, "_BURST": 4, "_SPELL": 4}.items():
        monkeypatch.setattr(overload, name, value)
    settings = parse_settings({"model": str(small_checkpoint), "dtype": "float32"})
    target = BenchTarget(small.CONFIG, settings, lambda _: nullcontext(small_server.client), 1, 4)
    numbers, plot = write_report(tmp_path, {}, list(MEASURES["overload"](target)))
    report = json.loads(numbers.read_bytes())
    assert len(report["deliveries"]) == 4
    assert sum(figure["name"].endswith("over alone") for figure in report["figures"]) == 5
    assert (40, 80, 220) in {color for _, color in Image.open(plot).getcolors(1 << 16)}
    small_server.wait_until_idle()
