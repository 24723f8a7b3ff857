"""A GPU runs behind the thread that feeds it. Here stand-ins lag in its place."""

import threading

import pytest
import torch

from tests.support.jobs import picture_job
from tests.support.rig import WAIT_S, join_transfers
from tests.support.server import wait_until
from tests.support.workload import PICTURE
from triton_omni.api.errors import StageFailed
from triton_omni.ar.pytorch.sequence import CHUNK_TOKENS
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.loading.loader import load
from triton_omni.bagel.model.models import ImageModel
from triton_omni.device import copies
from triton_omni.dit import stage
from triton_omni.dit.denoiser import Denoiser
from triton_omni.dit.span_pass import make_branch_kvs
from triton_omni.jobs.messages import Guidance, Noise


def test_rule_1_a_save_waits_for_the_device_though_the_next_step_does_not(rig):
    run, queued, device_runs = rig.runner.run, [], threading.Event()
    rig.callback(device_runs.set)

    class Queued:
        def __init__(self, step):
            self._step = step
            queued.append(step)

        def wait(self):
            assert device_runs.wait(WAIT_S)
            return run(self._step).wait()

    rig.runner.run = Queued
    job = rig.text(range(CHUNK_TOKENS + 2), publish=True)  # two steps, neither with a token to wait for
    wait_until(lambda: len(queued) == 2, what="the second step, while the first is unfinished")
    rig.settle()
    join_transfers()
    device_runs.set()
    assert rig.kv(job).isfinite().all()


def test_what_is_saved_outlives_the_reuse_of_its_blocks(rig):
    rig.pool.kv.zero_()
    saved = [rig.pool.read(blocks, range(20)) for blocks in [(0, 1), (3, 2)]]
    rig.pool.kv.fill_(1)
    assert not any(kv.any() for kv in saved)


def test_the_dit_stage_stays_one_turn_ahead_of_the_device(rig, monkeypatch):
    marks, behind = [], []

    class Lagging:
        def __init__(self, device):
            marks.append(self)

        def wait(self):
            behind.append((len(marks) - 1 - marks.index(self)) / 2)  # a turn has a mark at each end

        def seconds_since(self, start):
            return 0

    monkeypatch.setattr(stage, "DeviceEvent", Lagging)
    rig.start({**PICTURE, "num_inference_steps": 20, "step_cache": 1}).result()
    assert behind == [1] * 4, "four computed steps and the VAE make five turns"


def test_no_denoising_step_reads_from_the_device(small_checkpoint):
    """A meta tensor has no values, so `item`, `tolist` and a test of its truth all fail."""
    model = load(ImageModel, Checkpoint(small_checkpoint), torch.device("meta"), torch.float32)
    job = picture_job(
        "",
        size=(32, 16),
        noise=Noise(0, (), 128),
        time_points=8,
        timestep_shift=3,
        guidance=Guidance(4, 2, (0.4, 1), "global", 0),
        step_cache=1,
    )
    contexts = zip(("gen", "cfg_text", "cfg_img"), make_branch_kvs(model, [([], 0)] * 3, 2), strict=True)
    denoiser = Denoiser(job, model, dict(contexts))
    for turn in (turns := list(denoiser.turns())):
        denoiser.advance(turn)
    assert denoiser.stepper.latent.is_meta
    assert len(turns) < denoiser.steps


@pytest.mark.parametrize("for_good", [False, True])
@pytest.mark.parametrize("part", ["ar", "dit"])
def test_only_a_device_that_stays_broken_counts_as_a_crash(rig, monkeypatch, part, for_good):
    """A server ends a stage that crashes. Left alive, it would be the least loaded replica, and fail all."""

    def fail(*_):
        if for_good:
            monkeypatch.setattr(copies.DeviceEvent, "wait", fail)
        raise RuntimeError("an illegal memory access")

    crashes = []
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    monkeypatch.setattr(*((rig.runner, "run") if part == "ar" else (Denoiser, "advance")), fail)
    with pytest.raises(StageFailed, match=part):
        rig.start(PICTURE).result()
    assert bool(crashes) == for_good
