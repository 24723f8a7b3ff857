"""A stage of two ranks in this process, so that a fault can be placed inside a collective."""

import gc
import resource
import shutil
import time

import numpy as np
import pytest
import torch

from tests.support import reference, rollouts
from tests.support.adapters import Trained
from tests.support.calls import Bytes
from tests.support.edited_weights import negate_unsampled
from tests.support.plain import PlainBagel
from tests.support.ranks import followers, has_ended
from tests.support.rig import Rig
from tests.support.server import START_S, wait_until
from tests.support.workload import EDIT, ENDLESS_PICTURE, PICTURE, RED
from triton_omni import Pipeline, SetupError
from triton_omni.dit.parallel import ranks
from triton_omni.dit.parallel.collectives import Collectives
from triton_omni.jobs.messages import Progress
from triton_omni.pipeline import stage_factory

GROUP = {"dit_device": "cpu,cpu", "dit_parallel": 2}


@pytest.fixture(scope="module")
def adapter(small_checkpoint, tmp_path_factory):
    return f"style={Trained(small_checkpoint).save(tmp_path_factory.mktemp('lora'))}"


@pytest.fixture(scope="module")
def started(small_checkpoint, adapter, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with Rig(
        small_checkpoint, store, span_cache_bytes=0, lora=adapter, max_adapter_bytes="1MB", **GROUP
    ) as rig:
        rig.group, rig.expected = rig.dit._group, rig.answer(EDIT)
        yield rig
        last = followers()
    assert all(map(has_ended, last))


@pytest.fixture
def rig(started):
    """Whatever a test does, the group must then give the bytes that it gave before, and hold nothing."""
    yield started
    wait_until(lambda: not started.group.outage, START_S, "the group's return")
    assert started.answer(EDIT) == started.expected
    started.assert_idle()
    stage = started.dit
    adapters = {*map(id, [*stage._model.image_expert.adapters.values(), *stage._adapters._kept.values()])}
    wait_until(
        lambda: gc.collect() >= 0 and started.group._ranks._kept <= adapters, what="followers without KV"
    )
    assert len(followers()) == 1


def test_ranks_that_offload_give_the_same_bytes(started, small_checkpoint, adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "signal.py").write_text("raise SystemExit('a follower imported from the working folder')")
    (store := tmp_path / "store").mkdir()
    with Rig(small_checkpoint, store, lora=adapter, offload=True, **GROUP) as offloaded:
        for inputs in EDIT, {**EDIT, "lora": "style"}:
            assert offloaded.answer(inputs) == started.answer(inputs)


def stop_in_a_collective(rig, monkeypatch, inputs=ENDLESS_PICTURE):
    """Return a request whose leader waits for the KV of the follower, which is stopped, and that follower."""
    (follower,), gather, gathers = followers(), Collectives.all_gather, []

    def stopping(self, own, into=None):
        gathers.append(own)
        if len(gathers) == 6:  # the first step's last layer, after the source's two spans
            follower.suspend()
            wait_until(lambda: follower.status() == "stopped")
        return gather(self, own, into)

    monkeypatch.setattr(Collectives, "all_gather", stopping)
    request, unfinished = rig.start(inputs), rig.group._ranks.collectives._unfinished
    wait_until(lambda: len(gathers) >= 6 and any(not work.is_completed() for work in list(unfinished)))
    return request, follower


def distance(found, expected):
    return np.linalg.norm(found.latent - expected.latent) / np.linalg.norm(expected.latent)


@pytest.mark.parametrize(
    "inputs",
    [
        PICTURE,  # one patch
        {**PICTURE, "width": 48, "height": 48, "num_inference_steps": 17, "step_cache": 0.5},
        {**EDIT, "num_inference_steps": 7, "cfg_interval": (0.5, 0.9)},  # its branches come and go
    ],
)
def test_a_group_draws_what_one_rank_does(rig, small_pipeline, inputs):
    alone = small_pipeline.generate(**inputs, return_latent=True)
    assert distance(rig.start(inputs).result(), alone) <= 1e-5


def test_a_request_picks_an_adapter_on_every_rank(rig, make_rig, adapter):
    inputs = {**EDIT, "lora": "style", "lora_scale": 0.5}
    split = rig.start(inputs).result()
    assert distance(split, make_rig(lora=adapter).start(inputs).result()) <= 1e-5
    assert distance(split, rig.start(EDIT).result()) > 0.01


def test_a_group_rolls_out_with_each_upload_and_keeps_it_over_a_restart(rig, small_checkpoint, tmp_path):
    for seed in 1, 2:
        trained = Trained(small_checkpoint, seed=seed)
        rig.upload(trained.save(tmp_path / f"adapter-{seed}"))
        result = rig.start({**rollouts.EDIT_ROLLOUT, "lora": "policy"}).result()
        assert rollouts.distance(PlainBagel(trained.merge(tmp_path / f"merged-{seed}")), result, RED) <= 1e-5
    lost = rig.group._ranks
    followers()[0].kill()
    wait_until(lambda: rig.group._ranks is not lost and not rig.group.outage, START_S, "the group's return")
    again = rig.start({**rollouts.EDIT_ROLLOUT, "lora": "policy"}).result()
    assert rollouts.as_bytes(again) == rollouts.as_bytes(result)
    rig.coordinator.adapters.change("policy", None)


def test_fused_kernels_int8_and_a_merged_adapter_work_together(make_rig, adapter):
    settings = {"kernels": "fused", "quantize": "int8", "merge_lora": adapter.partition("=")[2]}
    inputs = {**EDIT, "width": 48, "height": 16, "num_inference_steps": 2}
    split, alone = (make_rig(**settings, **own).start(inputs).result() for own in (GROUP, {}))
    assert split.info["fingerprint"]["kernels"] == "fused"
    assert distance(split, alone) <= 0.01


def test_the_settings_of_a_small_card_work_with_an_adapter_the_step_cache_and_previews(make_rig, adapter):
    settings = {"dtype": "bfloat16", "quantize": "int8", "offload": True, "lora": adapter}
    inputs = {**EDIT, "width": 48, "height": 16, "num_inference_steps": 17, "step_cache": 0.5, "previews": 3}
    split, alone = (make_rig(**settings, **own).start({**inputs, "lora": "style"}) for own in (GROUP, {}))
    assert distance(split.result(), alone.result()) <= 0.02  # the adapter moves it by 0.5
    assert sum(bool(event.preview) for event in split.events if isinstance(event, Progress)) == 3


def test_previews_come_and_change_nothing(rig):
    request = rig.start({**EDIT, "previews": 1})
    assert Bytes.of(request.result()) == rig.expected
    assert sum(bool(event.preview) for event in request.events if isinstance(event, Progress)) == 1


@pytest.mark.parametrize("ending", ["cancelled", "timeout"])
def test_a_request_ends_during_a_collective_and_the_ranks_stay_in_step(rig, monkeypatch, ending):
    inputs = {**ENDLESS_PICTURE, "timeout_ms": 2000} if ending == "timeout" else ENDLESS_PICTURE
    request, follower = stop_in_a_collective(rig, monkeypatch, inputs)
    if ending == "cancelled":
        rig.coordinator.abort(request.id)
    assert request.error_text().startswith(ending)
    follower.resume()
    assert rig.answer(EDIT) == rig.expected
    assert followers() == [follower]


def test_a_rank_that_dies_in_a_collective_fails_every_job_by_name(rig, monkeypatch):
    request, follower = stop_in_a_collective(rig, monkeypatch)
    queued = rig.start(PICTURE)
    wait_until(lambda: len(rig.dit._tasks) == 2)
    follower.kill()
    expected = "stage_failed: dit: rank 1 on cpu died (Killed), and the ranks are starting again"
    assert [request.error_text(), queued.error_text(), rig.start(PICTURE).error_text()] == [expected] * 3


def test_a_collective_that_never_ends_is_given_up(rig, monkeypatch):
    """As when a GPU hangs, and its process still answers."""
    request, follower = stop_in_a_collective(rig, monkeypatch)
    monkeypatch.setitem(ranks._STALLED_S, "cpu", 0.5)
    assert "the ranks on cpu, cpu have been in one collective for 0.5 s" in request.error_text()
    monkeypatch.undo()
    wait_until(lambda: has_ended(follower))


def test_a_leader_that_runs_out_of_memory_in_a_pass_is_named(rig, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nMore advice")

    with monkeypatch.context() as patch:
        patch.setattr(rig.dit._model.image_expert.layers[1], "finish", full)
        error = rig.start(PICTURE).error_text()
    assert "dit: rank 0 on cpu failed with OutOfMemoryError: CUDA out of memory, and" in error


def test_a_follower_that_runs_out_of_memory_is_named_and_one_with_other_weights_never_joins(tmp_path, caplog):
    shutil.copytree(reference.CHECKPOINT, tmp_path, dirs_exist_ok=True)
    with Pipeline(tmp_path, dtype="float32", **GROUP) as pipeline:
        follower = max(followers(), key=lambda process: process.create_time())
        follower.rlimit(resource.RLIMIT_AS, (follower.memory_info().vms + (1 << 20),) * 2)
        negate_unsampled(tmp_path, 1)
        began = time.monotonic()
        with pytest.raises(Exception, match=r"stage_failed: dit: rank 1 on cpu failed with .*alloc"):
            pipeline.generate("a cat", width=1024, height=1024)
        assert time.monotonic() - began < 15
        wait_until(lambda: "has changed since rank 0 read it" in caplog.text, 120)
        with pytest.raises(Exception, match=r"rank 1 on cpu cannot start: .* restart the server"):
            pipeline.generate(**PICTURE)


def test_ranks_that_disagree_fail_the_start_and_leave_no_process(small_checkpoint, monkeypatch):
    before, load = followers(), stage_factory.load

    def other_weights(*arguments, **options):
        model = load(*arguments, **options)
        if hasattr(model, "image_expert"):
            model.image_expert.layers[1].k_norm.weight *= 1.1
        return model

    monkeypatch.setattr(stage_factory, "load", other_weights)  # the leader's alone
    with pytest.raises(SetupError, match="dit_parallel: the ranks failed their self-check: layer 1's keys"):
        Pipeline(small_checkpoint, dtype="float32", **GROUP)
    assert followers() == before
