"""The benchmark runs and adds up. What its figures come to is no test's business."""

import threading
from contextlib import nullcontext
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from tests.support import small
from triton_omni import Overloaded
from triton_omni.bagel.linear import Linear
from triton_omni.bagel.linear.packed import OneDnnLinear, PackedLinear
from triton_omni.cli.bench import bench
from triton_omni.device import copies
from triton_omni.settings import parse_settings
from triton_omni.tools.bench import limits, measures, memory, overload, training
from triton_omni.tools.bench.measures import MEASURES
from triton_omni.tools.bench.models import BAGEL_7B, adapter_parameters
from triton_omni.tools.bench.report import Delivery, Measurement
from triton_omni.tools.bench.target import BenchTarget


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
    figures = measures.share(BenchTarget(small.CONFIG, settings, nullcontext, repeats=2, tokens=4))
    weights = 2 * 128 * (256 + 128 + 3 * 200)
    flops = 2 * weights * (4 * 4 + 2) * 11  # tokens, passes
    assert [figure.ratio for figure in figures] == pytest.approx([flops / 0.25 / best, flops / 0.4 / best])


@pytest.mark.parametrize("winner", [(OneDnnLinear, 30), (OneDnnLinear, 10), (PackedLinear, 30)])
def test_the_rate_is_the_best_call_of_any_layout_and_size(winner, monkeypatch):
    now, seldom_fast = [0.0], cycle([0.02, 0.02, 0.001])

    def product(linear, rows):
        now[0] += len(rows) * (next(seldom_fast) if (type(linear), len(rows)) == winner else 0.01)

    monkeypatch.setattr(Linear, "product", product)
    monkeypatch.setattr(limits, "native_kernels", lambda *_: [OneDnnLinear, PackedLinear])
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


def test_the_trainers_adapter_has_its_known_size():
    assert round(2 * adapter_parameters(BAGEL_7B, training.RANK) / 1e6) == 323  # MB in bfloat16


def test_memory_that_is_taken_for_a_moment_is_seen(monkeypatch):
    readings = iter([100, 100, 900])
    monkeypatch.setattr(memory, "_taken", lambda *_: next(readings, 200))

    def until_the_peak_is_over():
        while readings.__length_hint__():
            pass

    assert memory.peak_during(until_the_peak_is_over, torch.device("cpu")) == 800


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--url", "127.0.0.1:1"], "--url does not go with timing"),
        (["--step-cache", "0.5"], "--step-cache does not go with timing"),
        (["--quality", "--only", "share"], "--only does not go with --quality"),
        (["--model", "x", "--layers", "3"], "--layers does not go with --model"),
        (["engines", "--only", "share"], "--only does not go with bench engines"),
        (["engines", "--quality"], "--quality does not go with bench engines"),
        (["--out", __file__], "cannot write to"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(flags, named):
    result = CliRunner().invoke(bench, flags)
    assert result.exit_code
    assert named in result.output + str(result.exception)


class PricedServer:
    """A stand-in whose requests cost known times on a clock of its own."""

    now, held, _unread = 0.0, 0, 0

    def __init__(self, settings=None, **in_process):
        self._speed = 4 if in_process else 2 if settings.quantize else 1
        self._salts = set()

    def generate(self, text, *, cache_salt, num_inference_steps=0, max_tokens=0, step_cache=0, **_):
        cost = (num_inference_steps * (1 - step_cache) + max_tokens) / self._speed
        cost /= 8 if cache_salt in self._salts else 1
        cost /= 1 if threading.current_thread() is threading.main_thread() else 2  # beside another
        self._salts.add(cache_salt)
        PricedServer.now += cost + self._unread
        self._unread = 0
        PricedServer.held = len(text) // 2 + 2

    def generate_many(self, text, *, n, noise_level=0, **_):
        PricedServer.now += n * (1.25 if noise_level else 1)

    def load_adapter(self, name, file, config):
        PricedServer.now += 3
        self._unread = 5

    def close(self):
        pass


@pytest.mark.parametrize(
    ("name", "ratio"),
    [
        ("overhead", 4),
        ("sharing", 0.5),
        ("span-cache", 8),
        ("step-cache", 4),
        ("memory", 10),
        ("rollouts", 1.25),
    ],
)
def test_each_measure_finds_a_known_ratio(name, ratio, monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: PricedServer.now)
    monkeypatch.setattr("triton_omni.tools.bench.target.time", clock)
    monkeypatch.setattr(measures, "Pipeline", PricedServer)
    monkeypatch.setattr(measures, "peak_during", lambda work, device: (work(), PricedServer.held)[1])
    settings = parse_settings({"device": "cpu"})
    target = BenchTarget(small.CONFIG, settings, lambda own: nullcontext(PricedServer(own)), 2, tokens=4)
    (figure,) = MEASURES[name](target)
    assert figure.ratio == pytest.approx(ratio)
    assert f"{ratio:.3f}" in str(figure)


def test_a_swap_is_its_call_and_what_the_next_picture_takes_more(monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: PricedServer.now)
    monkeypatch.setattr("triton_omni.tools.bench.target.time", clock)
    monkeypatch.setattr(training, "BAGEL_7B", small.CONFIG)
    monkeypatch.setattr(training, "_copy_seconds", lambda file: 0.5)
    settings = parse_settings({"device": "cpu"})
    target = BenchTarget(small.CONFIG, settings, lambda own: nullcontext(PricedServer(own)), 2, tokens=4)
    assert [figure.ratio for figure in training.swap(target)] == pytest.approx([6, 10])


def test_overloads_figures_follow_from_the_outcomes(monkeypatch):
    def in_order(request, times):
        """A stand-in server that takes 2 s a picture, and refuses what would be late."""
        deadline_s, free, outcomes = (request.keywords["timeout_ms"] or 1e9) / 1000, 0, []
        for at in times:
            late = max(free, at) + 2 > at + deadline_s
            free = free if late else max(free, at) + 2
            outcomes.append(overload._Outcome(Overloaded if late else None, at, at + 0.1 if late else free))
        return outcomes

    monkeypatch.setattr(overload, "_send", in_order)
    monkeypatch.setattr(overload, "seconds", lambda work: 2)
    assert [figure.ratio for figure in overload._bursts(print, 32)] == [1, 1]
    results = list(overload._steady_arrivals(print))
    loads = [x for each in results if isinstance(each, Delivery) for x in (each.offered, each.delivered)]
    assert loads == pytest.approx([0.5, 0.5, 1, 1, 2, 1, 3, 1])
    assert [each.ratio for each in results if isinstance(each, Measurement)] == pytest.approx([1, 0.05])
