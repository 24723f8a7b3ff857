"""A CPU's kernel is chosen by timing, once for a machine. The clock is a fake."""

import errno
import fcntl
import itertools
import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch

from tests.support.server import wait_until
from triton_omni.bagel import demo
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.linear import Linear, choices, timing, tuning
from triton_omni.bagel.linear.packed import PlainLinear
from triton_omni.bagel.loading.loader import load
from triton_omni.bagel.model.models import ImageModel, TextModel

CPU = torch.device("cpu")


class Timed(PlainLinear):
    now = 0.0
    seconds = staticmethod(lambda rows: 0)

    def _multiply(self, x):
        if self.out_features != timing._OUTPUTS:
            return super()._multiply(x)
        Timed.now += self.seconds(len(x))
        return None


class First(Timed):
    pass


class Second(Timed):
    pass


class Third(Timed):
    pass


def fake_machine(patch):
    patch.setattr(timing, "perf_counter", lambda: Timed.now)
    patch.setattr(timing, "_INPUTS", 8)
    patch.setattr(tuning, "_candidates", lambda *_: [First, Second, Third])


def restart(*costs):
    """Each kernel's cost is its seconds a row, or a function from rows to seconds."""
    for kind, cost in zip([First, Second, Third], costs, strict=True):
        kind.seconds = staticmethod(cost if callable(cost) else lambda rows, cost=cost: cost * rows)
    Timed.now = 0.0
    choices.chosen.cache_clear()


def tuned(workload="image", dtype=torch.float32):
    tuning.tune(linear := Linear(1024, 1024, dtype=dtype), None, workload)
    return type(linear)


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    fake_machine(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "triton-omni" / "cpu-kernels"


@pytest.mark.parametrize(
    ("costs", "winner"),
    [((1, 2, 3), First), ((3, 1, 2), Second), ((2, 3, 1), Third), ((3, 2, 1), Third), ((1, 0.97, 2), First)],
)
def test_the_fastest_wins_and_a_near_tie_goes_to_the_default(costs, winner):
    restart(*costs)
    assert tuned("image") is tuned("text") is winner


@pytest.mark.parametrize(("fast_calls", "winner"), [(2, First), (8, Second)])
def test_a_few_lucky_or_unlucky_calls_decide_nothing(fast_calls, winner, monkeypatch):
    monkeypatch.setattr(Timed, "most_rows", lambda *_: None)
    luck = itertools.cycle([0.01] * fast_calls + [100] * (10 - fast_calls))
    restart(1, lambda rows: rows * next(luck), 2)
    assert tuned() is winner


def test_each_part_gets_the_kernel_for_its_rows_and_decoding_is_not_traded(small_checkpoint, monkeypatch):
    monkeypatch.setattr(tuning, "_WORTH_TIMING", 0)
    restart(1, lambda rows: 5 + rows / 100, 2)  # slower only at four rows
    text, image = (
        load(kind, Checkpoint(small_checkpoint), CPU, torch.float32) for kind in (TextModel, ImageModel)
    )

    def kinds(*parts):
        return {type(module) for part in parts for module in part.modules() if isinstance(module, Linear)}

    assert kinds(text, image.text_expert) == {First}
    assert kinds(image.image_expert, image.vit) == {Second}


def test_a_weight_that_the_winner_cannot_hold_gets_the_default(monkeypatch):
    restart(3, 2, 1)
    monkeypatch.setattr(Third, "can_hold", lambda weight: False)
    assert tuned() is First


def test_a_kept_choice_survives_contrary_timings():
    restart(3, 1, 2)
    assert tuned() is Second
    restart(1, 3, 2)
    assert tuned("image") is tuned("text") is Second
    assert Timed.now == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(choices, "_cpu_model", lambda: {"model name": "another"}),
        lambda patch: patch.setattr(choices, "cpu_has", lambda name: not tuning.cpu_has(name)),
        lambda patch: patch.setenv("ONEDNN_MAX_CPU_ISA", "DEFAULT"),
        lambda patch: patch.setattr(torch, "__version__", "99"),
        lambda patch: patch.setattr(torch, "get_num_threads", lambda: 999),
        lambda patch: patch.setattr(tuning, "_candidates", lambda *_: [Second, Third]),
    ],
    ids=["cpu", "instructions", "limit", "torch", "threads", "candidates"],
)
def test_another_setup_has_a_choice_of_its_own(change):
    restart(3, 1, 2)
    assert tuned() is Second
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        restart(3, 2, 1)
        assert tuned() is Third
    restart(3, 2, 1)
    assert tuned() is Second
    assert tuned(dtype=torch.bfloat16) is Third


def start_a_stage(costs, results):
    fake_machine(pytest.MonkeyPatch())
    restart(*costs)
    results.put((tuned().__name__, Timed.now > 0))


def test_two_processes_that_start_together_agree_and_only_one_times(folder):
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    stages = [
        context.Process(target=start_a_stage, args=(costs, results), daemon=True)
        for costs in [(3, 1, 2), (3, 2, 1)]
    ]

    def waiting():
        return {int(line.split()[5]) for line in Path("/proc/locks").read_text().splitlines() if "->" in line}

    folder.mkdir(parents=True)
    with (folder / ".lock").open("ab") as lock:  # until both have found no choice
        fcntl.flock(lock, fcntl.LOCK_EX)
        for stage in stages:
            stage.start()
        wait_until(lambda: waiting() >= {stage.pid for stage in stages}, 120)
    (one, one_timed), (other, other_timed) = (results.get(timeout=60) for _ in stages)
    for stage in stages:
        stage.join()
    assert one == other != "First"
    assert one_timed != other_timed


@pytest.mark.parametrize(
    "damage",
    [
        b'{"kernels": {"te',
        b"\xff\0",
        b"[]",
        b'{"kernels": {"text": "Second"}}',
        json.dumps({"kernels": {"text": "Gone", "image": []}}).encode(),
    ],
)
def test_a_damaged_choice_is_named_and_made_again_once(damage, folder, caplog):
    restart(3, 1, 2)
    tuned()
    (file,) = folder.glob("*.json")
    file.write_bytes(damage)
    for costs in (3, 2, 1), (1, 2, 3):
        restart(*costs)
        assert tuned() is Third
    assert caplog.text.count(f"{file} is damaged") == 1


def refuse_writing(patch):
    """Permissions would not stop root."""
    real = Path.open

    def read_only(path, mode="r", *arguments, **options):
        if not mode.startswith("r"):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, mode, *arguments, **options)

    patch.setattr(Path, "open", read_only)


@pytest.mark.parametrize("fault", ["read-only", "a file in the way", "no home"])
def test_where_no_choice_can_be_kept_nothing_is_timed(fault, folder, monkeypatch, caplog):
    if fault == "read-only":
        refuse_writing(monkeypatch)
    elif fault == "a file in the way":
        folder.parent.touch()
    else:
        monkeypatch.delenv("XDG_CACHE_HOME")
        monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    restart(3, 1, 2)
    assert tuned("image") is tuned("text") is First
    assert Timed.now == 0
    assert caplog.text.count("set XDG_CACHE_HOME") == 1


def test_a_choice_that_a_full_disk_loses_is_not_used(monkeypatch):
    def disk_full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(json, "dump", disk_full)
    restart(3, 1, 2)
    assert tuned() is First


def test_a_filled_cache_may_be_read_only(monkeypatch):
    restart(3, 1, 2)
    tuned()
    refuse_writing(monkeypatch)
    restart(1, 2, 3)
    assert tuned() is Second


def test_the_demo_times_nothing_and_writes_nothing(folder):
    restart(3, 1, 2)
    for kind in TextModel, ImageModel:
        load(kind, Checkpoint(demo.CHECKPOINT), CPU, torch.float32)
    assert Timed.now == 0
    assert not folder.parent.exists()
