"""The request limits, the store's reservations and deadlines."""

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import routes
from tests.support.calls import ROUTES, Call
from tests.support.workload import (
    CHAT,
    EDIT,
    ENDLESS_PICTURE,
    LONG_CHAT,
    LONG_PROMPT,
    PICTURE,
    ROOM_FOR_ONE_EDIT,
)
from triton_omni.api.errors import InvalidArgument, Overloaded


@pytest.fixture
def hold(tight_server):
    """Start a stream that stays admitted for the rest of the test."""
    calls = []

    def start(inputs, event="queued"):
        calls.append(Call(tight_server, "grpc_stream", inputs).wait_for(event))
        return calls[-1]

    yield start
    for call in calls:
        call.cancel()


def assert_overloaded(server, inputs, limit):
    """Those that fill the server never end, so any answer at all was given without waiting for them."""
    status, body = routes.infer(server, inputs)
    assert status == 503
    assert f"overloaded: the server is full: the limit, {limit}" in body["error"]
    with pytest.raises(InferenceServerException, match=limit) as refusal:
        routes.grpc_infer(server, inputs)
    assert refusal.value.status() == "StatusCode.UNAVAILABLE"
    for route in ROUTES:
        assert isinstance(Call(server, route, inputs).error(), Overloaded)


def test_pictures_cannot_crowd_out_chat(tight_server, hold):
    hold(ENDLESS_PICTURE, "step")
    hold(ENDLESS_PICTURE)
    assert_overloaded(tight_server, PICTURE, "max_image_requests, is 2")
    assert Call(tight_server, "http", CHAT).result().text


def test_a_full_server_refuses_at_once_and_stays_ready_and_healthy(tight_server, hold):
    picture = hold(ENDLESS_PICTURE, "step")
    waiting = [hold({**CHAT, "images": EDIT["images"] * 2}) for _ in range(3)]  # for the store
    assert_overloaded(tight_server, CHAT, "max_requests, is 4")
    assert tight_server.is_ready()
    tight_server.client.check_health()
    picture.cancel()
    assert all(call.result().text for call in waiting)


def test_a_request_waits_for_the_store_without_holding_anything(tight_server, hold):
    expected = Call(tight_server, "http", EDIT).result()
    first = hold(ENDLESS_PICTURE, "step")
    leased, files = tight_server.metrics()["kv_leased_bytes"], set(tight_server.store_files())
    assert sum(path.stat().st_size for path in files) <= leased <= ROOM_FOR_ONE_EDIT

    second = hold(EDIT)
    metrics = tight_server.metrics()
    assert (metrics["requests_in_flight"], metrics['requests_waiting{stage="store"}']) == (2, 1)
    assert (metrics["kv_leased_bytes"], metrics["kv_blocks_in_use"]) == (leased, 0)
    assert set(tight_server.store_files()) == files
    first.cancel()
    assert second.result() == expected


def test_a_request_that_could_never_fit_the_store_is_refused(tight_server):
    error = Call(tight_server, "http", {**PICTURE, "text_input": LONG_PROMPT}).error()
    assert isinstance(error, InvalidArgument)
    assert f"kv_store_bytes, is {ROOM_FOR_ONE_EDIT}" in str(error)


@pytest.mark.parametrize("route", ROUTES)
def test_a_deadline_ends_a_request_that_is_still_queued(tight_server, hold, route):
    hold(ENDLESS_PICTURE, "step")
    error = Call(tight_server, route, {**PICTURE, "text_input": LONG_PROMPT[:60], "timeout_ms": 200}).error()
    assert str(error) == "timeout: queue for the KV store: the request ran past timeout_ms, 200"


def test_a_deadline_is_a_500_that_names_the_stage(tight_server):
    status, body = routes.infer(tight_server, {**LONG_CHAT, "timeout_ms": 300})
    assert status == 500
    assert "timeout: ar: " in body["error"]
