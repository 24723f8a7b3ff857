"""A request that is cancelled stops its work and gives back all that it holds."""

import contextlib
import http.client
import json
import random
import time

import pytest

from tests.support import footprint, routes
from tests.support.calls import STREAMS, Call
from tests.support.server import wait_until
from tests.support.workload import CHAT, EDIT, ENDLESS_PICTURE, LONG_CHAT, THINKING_EDIT
from triton_omni.api.errors import Cancelled


def ended(server, outcome):
    metrics = server.metrics()
    return sum(
        metrics[f'requests_total{{modality="{kind}",outcome="{outcome}"}}'] for kind in ("image", "text")
    )


# Beside `LONG_CHAT`, two of these would pass the bound on KV that may be swapped out, so the second waits.
HALF_THE_POOL = {**LONG_CHAT, "text_input": "0123456789" * 205}


@pytest.mark.parametrize("route", STREAMS)
@pytest.mark.parametrize(
    ("ahead", "event", "queue"),
    [([ENDLESS_PICTURE], "step", "store"), ([LONG_CHAT, HALF_THE_POOL], "text", "ar")],
    ids=["denoising", "decoding"],
)
def test_hanging_up_ends_a_stream_that_waits_and_one_that_runs(tight_server, route, ahead, event, queue):
    """https://github.com/triton-inference-server/server/issues/7077"""
    before, gauge = ended(tight_server, "cancelled"), f'requests_waiting{{stage="{queue}"}}'
    running = [Call(tight_server, route, inputs).wait_for(event) for inputs in ahead]
    waiting = Call(tight_server, route, ahead[-1]).wait_for("queued")
    wait_until(lambda: tight_server.metrics()[gauge] == 1)
    waiting.cancel()
    wait_until(lambda: ended(tight_server, "cancelled") == before + 1 and not tight_server.metrics()[gauge])
    assert event not in waiting.events
    assert not any(call.done() for call in running)
    for call in running:
        call.cancel()
    wait_until(lambda: ended(tight_server, "cancelled") == before + 1 + len(running))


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
