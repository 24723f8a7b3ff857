"""Deadlines and cancellations, with work held back at chosen places."""

import pytest

from tests.support.rig import join_transfers
from tests.support.sampling import makes_draw
from tests.support.server import wait_until
from tests.support.workload import CHAT, EDIT, ENDLESS_PICTURE, ROOM_FOR_ONE_EDIT, THINKING_EDIT
from triton_omni.api.errors import Cancelled, Overloaded, Timeout
from triton_omni.jobs.messages import DenoiseJob, ImageSpanJob


def test_the_servers_deadline_holds_for_a_request_without_one(make_rig):
    rig = make_rig(timeout_ms=300)
    with pytest.raises(Timeout):
        rig.answer(ENDLESS_PICTURE)
    rig.assert_idle()


def test_a_deadline_names_a_stage_that_is_stuck(rig):
    rig.warm_up()
    stuck = rig.gate(rig.dit, "_step")
    with pytest.raises(Timeout, match=r"^timeout: dit: the request ran past timeout_ms, 1000$"):
        rig.answer({**CHAT, "images": EDIT["images"], "timeout_ms": 1000})
    stuck.open()
    rig.assert_idle()


def test_nothing_expires_while_it_queues_behind_a_slow_dit_stage(make_rig):
    """https://github.com/vllm-project/vllm-omni/issues/3743"""
    rig = make_rig(kv_store_bytes=2 * ROOM_FOR_ONE_EDIT, kv_cache_tokens=96, span_cache_bytes=0)
    edit = {**EDIT, "width": 16, "height": 16}
    expected = rig.answer(edit)
    rig.stages.ar.events.clear()
    slow = rig.gate(rig.dit, "_step")
    requests = [rig.start(edit) for _ in range(32)]
    with pytest.raises(Overloaded):
        rig.answer(edit)
    wait_until(lambda: rig.metrics.values["requests_waiting:store"] == 30)
    wait_until(lambda: sum(event.ticket is not None for event in rig.stages.ar.events) == 2)
    rig.skip_time(300)  # ten times what a copy may take
    slow.open()
    assert [request.result().image_bytes for request in requests] == [expected.file] * 32
    rig.assert_idle()


PHASES = {
    "decoding a source": lambda rig: (rig.coordinator.decoder, "decode"),
    "prefill": lambda rig: (rig.runner, "run"),
    "saving KV": lambda rig: (rig.pool, "read"),
    "loading KV": lambda rig: (rig.spans, "load"),
    "installing KV": lambda rig: (rig.pool, "install"),
    "an image span": lambda rig: (rig.dit, "_step", lambda task: isinstance(task.job, ImageSpanJob)),
    "decoding": lambda rig: (rig.runner, "run", makes_draw(2)),
    "denoising": lambda rig: (rig.dit, "_step", lambda task: isinstance(task.job, DenoiseJob)),
    "the VAE's decoding": lambda rig: (rig.dit._model.vae, "decode"),
}


@pytest.mark.parametrize("phase", PHASES)
def test_work_that_outlives_its_cancelled_request_leaves_nothing(rig, small_pipeline, phase):
    gate = rig.gate(*PHASES[phase](rig))
    request = rig.start(THINKING_EDIT)
    gate.wait()
    rig.coordinator.abort(request.id)
    if phase != "decoding a source":  # which runs on the request's own thread
        request.ending()
    gate.open()
    with pytest.raises(Cancelled):
        request.result()
    assert rig.answer(THINKING_EDIT).file == small_pipeline.generate(**THINKING_EDIT).image_bytes
    join_transfers()
    rig.assert_idle()
