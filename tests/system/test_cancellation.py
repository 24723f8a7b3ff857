"""A request that is cancelled stops its work and gives back all that it holds."""

import contextlib
import http.client
import json
import random
import time

import pytest

from tests.handoff import footprint
from tests.handoff.calls import STREAMS, Call
from tests.handoff.rig import join_transfers
from tests.handoff.workload import CHAT, EDIT, ENDLESS_PICTURE, LONG_CHAT
from tests.support import routes
from tests.support.server import wait_until
from triton_omni.errors import Cancelled
from triton_omni.jobs import DenoiseJob, ImageSpanJob

THINKING_EDIT = {**EDIT, "think": True, "max_tokens": 4, "ignore_eos": True}

PHASES = {
    "decoding a source": lambda rig: (rig.coordinator._decoder, "decode"),
    "prefill": lambda rig: (rig.runner, "run"),
    "saving KV": lambda rig: (rig.pool, "read"),
    "loading KV": lambda rig: (rig.spans, "load"),
    "installing KV": lambda rig: (rig.pool, "install"),
    "an image span": lambda rig: (rig.dit, "_step", lambda task: isinstance(task.job, ImageSpanJob)),
    "decoding": lambda rig: (rig.runner, "run", lambda step: step.pieces[0].draw == 2),
    "denoising": lambda rig: (rig.dit, "_step", lambda task: isinstance(task.job, DenoiseJob)),
    "the VAE's decoding": lambda rig: (rig.dit._model.vae, "decode"),
}


def ended(server, outcome):
    metrics = server.metrics()
    return sum(
        metrics[f'requests_total{{modality="{kind}",outcome="{outcome}"}}'] for kind in ("image", "text")
    )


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


@pytest.mark.parametrize("route", STREAMS)
@pytest.mark.parametrize(
    ("inputs", "event", "queue"),
    [(ENDLESS_PICTURE, "step", "store"), (LONG_CHAT, "text", "ar")],
    ids=["denoising", "decoding"],
)
def test_hanging_up_ends_a_stream_that_waits_and_one_that_runs(tight_server, route, inputs, event, queue):
    """https://github.com/triton-inference-server/server/issues/7077"""
    before, gauge = ended(tight_server, "cancelled"), f'requests_waiting{{stage="{queue}"}}'
    running = Call(tight_server, route, inputs).wait_for(event)
    waiting = Call(tight_server, route, inputs).wait_for("queued")
    wait_until(lambda: tight_server.metrics()[gauge] == 1)
    waiting.cancel()
    wait_until(lambda: ended(tight_server, "cancelled") == before + 1 and not tight_server.metrics()[gauge])
    assert not running.done()
    running.cancel()
    wait_until(lambda: ended(tight_server, "cancelled") == before + 2)


def test_a_unary_request_whose_client_left_stops_at_its_deadline(tight_server):
    before = ended(tight_server, "timeout")
    body = json.dumps(routes.as_json({**ENDLESS_PICTURE, "timeout_ms": 1000}))
    with contextlib.closing(http.client.HTTPConnection(tight_server.http)) as connection:
        connection.request("POST", "/v2/models/bagel/generate", body)
        wait_until(
            lambda: tight_server.metrics()["requests_in_flight"] or ended(tight_server, "timeout") > before
        )
    wait_until(lambda: ended(tight_server, "timeout") == before + 1)


def test_a_hundred_cancellations_leave_shared_memory_at_its_baseline(small_server):
    """https://github.com/vllm-project/vllm-omni/issues/4414"""
    baseline, dice = footprint.shm_use(small_server), random.Random(0)
    slow = [{**THINKING_EDIT, "num_inference_steps": 1000}, {**LONG_CHAT, "images": EDIT["images"]}]
    for _ in range(10):
        calls = [Call(small_server, dice.choice(STREAMS), dice.choice(slow)) for _ in range(10)]
        for call in calls:
            time.sleep(dice.uniform(0, 0.06))  # to land in any phase
            call.cancel()
        assert all(isinstance(call.error(), Cancelled) for call in calls)
    assert Call(small_server, "sse", CHAT).result().text
    assert footprint.shm_use(small_server) == baseline
