"""The benchmark runs against a real server."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from PIL import Image

from tests.support import small
from tests.support.server import run_command
from triton_omni import Pipeline
from triton_omni.settings import parse_settings
from triton_omni.tools.bench import overload, training
from triton_omni.tools.bench.limits import projection_flops
from triton_omni.tools.bench.measures import MEASURES
from triton_omni.tools.bench.report import write_report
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


class Witness:
    """A client that keeps what the server said about each request, to hold a measure's figures against."""

    def __init__(self, client):
        self._client, self.infos, self.served = client, [], []
        self._began = time.perf_counter()

    def serve(self, settings):
        self.served.append(settings)
        return nullcontext(self)

    def generate(self, *arguments, **inputs):
        result = self._client.generate(*arguments, **inputs)
        self.infos.append(result.info)
        return result

    def generate_many(self, *arguments, **inputs):
        results = self._client.generate_many(*arguments, **inputs)
        self.infos += [result.info for result in results]
        return results

    def load_adapter(self, *arguments):
        return self._client.load_adapter(*arguments)

    def sent(self, name):
        return [info["request"][name] for info in self.infos]

    @property
    def seconds(self):
        """The server's own times, which a client's cannot be below."""
        return [info["timings_ms"]["total"] / 1000 for info in self.infos]

    @property
    def waited_s(self):
        return time.perf_counter() - self._began


@pytest.fixture
def witness(small_server):
    return Witness(small_server.client)


@pytest.fixture
def measure(witness, small_checkpoint):
    settings = parse_settings({"model": str(small_checkpoint), "dtype": "float32", "device": "cpu"})
    return lambda name: list(MEASURES[name](BenchTarget(small.CONFIG, settings, witness.serve, 1, tokens=4)))


def test_share_counts_the_work_of_two_branches_with_and_without_a_third(measure, witness):
    figures = measure("share")
    assert witness.sent("cfg_img_scale")[1:] == [1.0, 1.5]
    # Six steps, all guided but the last, over 16 patches and two markers.
    giga_flops = projection_flops(small.CONFIG.transformer) * 11 * 18 / 1e9
    for figure, seconds in zip(figures, witness.seconds[1:], strict=True):
        assert seconds <= giga_flops / figure.value <= witness.waited_s
        assert figure.ratio < 1


def test_schema_times_whole_answers_with_and_without_one(measure, witness):
    *rates, first_token = measure("schema")
    counts = [info["usage"]["completion_tokens"] for info in witness.infos]
    assert counts == [4] * 12 + [1] * 2
    constrained = [bool(info["request"].get("structured_outputs")) for info in witness.infos]
    assert (sum(constrained[2:6]), constrained[6], any(constrained[7:12])) == (1, True, False)
    assert witness.seconds[6] <= 4 / rates[0].value <= witness.waited_s
    assert witness.seconds[11] <= 4 / rates[0].baseline <= witness.waited_s
    assert witness.seconds[12] <= first_token.value / 1000 <= witness.waited_s


def test_overhead_times_an_edit_through_triton(measure, witness):
    (figure,) = measure("overhead")
    assert "vae" in [span["kind"] for span in witness.infos[-1]["spans"]]
    assert witness.seconds[-1] <= figure.value <= witness.waited_s


def test_sharing_times_a_picture_and_a_chat_in_turn_and_at_once(measure, witness):
    (figure,) = measure("sharing")
    modalities, seconds = witness.sent("modality")[1:], witness.seconds[1:]
    assert modalities[:2] == sorted(modalities[2:]) == ["image", "text"]
    assert sum(seconds[:2]) <= figure.baseline <= witness.waited_s
    assert max(seconds[2:]) <= figure.value <= witness.waited_s


def test_span_cache_times_a_miss_and_a_hit(measure, witness):
    (figure,) = measure("span-cache")
    assert [bool(info["cached_tokens"]) for info in witness.infos] == [False, True] * 2
    assert min(witness.seconds[0::2]) <= figure.value <= witness.waited_s
    assert min(witness.seconds[1::2]) <= figure.baseline <= witness.waited_s


def test_step_cache_times_an_exact_picture_and_a_cached_one_in_int8(measure, witness):
    (figure,) = measure("step-cache")
    assert [settings.quantize for settings in witness.served] == [None, "int8"]
    assert (witness.sent("step_cache")[1::2], witness.sent("num_inference_steps")[1::2]) == (
        [0, 0.5],
        [50, 50],
    )
    assert witness.seconds[1] <= figure.value <= witness.waited_s
    assert witness.seconds[3] <= figure.baseline <= witness.waited_s


def test_interleaving_times_one_answer_and_its_rounds_as_requests(measure, witness):
    uncached, cached, between = measure("interleaving")
    assert witness.sent("modality")[1:] == ["interleaved"] * 8
    assert [info["parts"].count("image") for info in witness.infos[2:]] == [3, *[1] * 6]
    assert [bool(info["cached_tokens"]) for info in witness.infos[2:]] == [False] * 5 + [True] * 2
    assert witness.seconds[2] <= uncached.baseline == cached.baseline
    assert sum(witness.seconds[3:6]) <= uncached.value <= witness.waited_s
    assert sum(witness.seconds[6:]) <= cached.value <= witness.waited_s
    assert between.baseline < between.value < 1000 * witness.seconds[2] / 2


def test_rollouts_times_groups_that_differ_only_in_their_noise_and_seeds(measure, witness, monkeypatch):
    monkeypatch.setattr(training, "GROUP", 4)
    (figure,) = measure("rollouts")
    assert [info.get("trajectory_shape") for info in witness.infos[2:]] == (
        [[3, 16, 64]] * 2 + [None] * 2
    ) * 2
    noisy, plain = witness.infos[2]["request"], witness.infos[-1]["request"]
    differing = {name for name in noisy | plain if noisy.get(name) != plain.get(name)}
    assert differing - {"cache_salt"} == {"seed", "noise_level", "sde_window"}
    assert (plain["num_inference_steps"], plain["cfg_interval"]) == (15, [0, 1])
    assert len(set(witness.sent("seed"))) == 10
    calls = [max(witness.seconds[first : first + 2]) for first in range(2, 10, 2)]
    assert sum(calls[::2]) <= figure.value
    assert sum(calls[1::2]) <= figure.baseline <= witness.waited_s - figure.value


def test_swap_draws_twice_with_each_new_adapter_within_the_room_that_it_sets(small_checkpoint, monkeypatch):
    deeper = replace(small.CONFIG, transformer=replace(small.CONFIG.transformer, layers=6))
    monkeypatch.setattr(training, "BAGEL_7B", deeper)
    witnesses = []

    @contextmanager
    def serve(settings):
        with Pipeline(**dict(settings)) as pipeline:
            witnesses.append(Witness(pipeline))
            yield witnesses[0]

    settings = parse_settings({"model": str(small_checkpoint), "dtype": "float32", "device": "cpu"})
    figures = list(MEASURES["swap"](BenchTarget(small.CONFIG, settings, serve, repeats=1, tokens=4)))
    digests = [info["lora"]["digest"] for info in witnesses[0].infos]
    assert (digests[::2], len(set(digests))) == (digests[1::2], 4)
    assert [figure.name for figure in figures[::2]] == [
        "load_adapter of 0.481 MB, rank 64, over a copy",
        "load_adapter of 1.44 MB, rank 192, over a copy",
    ]


GROWING = """
import sys

for megabytes in sys.stdin:
    held = b"x" * int(megabytes) * 1_000_000
    print(flush=True)
"""


def test_memory_finds_what_a_process_takes_for_a_long_prompt(measure, witness):
    """The small model's KV is lost in the host's noise, so another process takes 100 kB a token as well."""
    pipes, generate = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, witness.generate
    with subprocess.Popen([sys.executable, "-c", GROWING], text=True, **pipes) as growing:

        def generate_and_grow(text, **inputs):
            print(len(text) // 20, file=growing.stdin, flush=True)
            growing.stdout.readline()
            return generate(text, **inputs)

        witness.generate = generate_and_grow
        (figure,) = measure("memory")
    assert [info["usage"]["prompt_tokens"] for info in witness.infos[1::2]] == [3720, 372]
    assert figure.value - figure.baseline == pytest.approx(372 - 37, abs=150)


def test_footprint_holds_the_servers_processes_against_its_files(measure, small_server, small_checkpoint):
    (figure,) = measure("footprint")
    stages = [small_server.stub(f"bagel_{stage}").memory_full_info().uss for stage in ("ar", "dit")]
    assert figure.value >= sum(stages) / 1e9
    assert (
        figure.baseline == sum(file.stat().st_size for file in small_checkpoint.glob("*.safetensors")) / 1e9
    )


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
