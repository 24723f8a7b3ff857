"""`X-Request-Id`, `/health`, and what the log and the metrics say of an error."""

import contextlib
import json
import re
from http.client import HTTPConnection

import pytest

from tests.support.server import wait_until
from tests.system.openai.support import ENDLESS_DRAWING, QUICK, routes_alone

DRAW = "/v1/images/generations"
CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}


def errors(server, status):
    return server.metrics().get(f'openai_errors_total{{status="{status}"}}', 0)


@pytest.mark.parametrize("given", ["Root=1-67891233/ab_c.d:e+f", "x" * 126])
def test_a_clients_id_comes_back_and_reaches_the_log(server, given):
    response, body = server.call(DRAW, {"prompt": "a cat", "n": 2, **QUICK}, **{"x-request-id": given})
    assert response.getheader("X-Request-Id") == given
    assert [item["info"]["request_id"] for item in json.loads(body)["data"]] == [f"{given}-0", f"{given}-1"]
    wait_until(lambda: f"request {given}-1: image in" in server.log)


@pytest.mark.parametrize("given", [None, "", "two words", "<b>\x1b[31m", "caf\xe9", "x" * 127])
def test_a_missing_or_unsafe_id_is_replaced(server, given):
    headers = {} if given is None else {"X-Request-Id": given}
    response, body = server.call("/v1/chat/completions", {**CHAT, "stream": True}, **headers)
    assert re.fullmatch("[0-9a-f]{16}", made := response.getheader("X-Request-Id"))
    assert f'"request_id":"{made}"' in body.decode()


def test_calls_with_one_id_stay_apart(server):
    with server.connect() as first, server.connect() as second:
        for connection in (first, second):
            body = json.dumps({"prompt": "a cat", "n": 2, **ENDLESS_DRAWING})
            connection.request("POST", DRAW, body, server.headers(**{"X-Request-Id": "twice"}))
        server.wait_for_requests(4)
        first.close()
        server.wait_for_requests(2)
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("status", "path", "body", "headers"),
    [
        (401, "/v1/models", None, {"Authorization": "Bearer wrong"}),
        (404, "/v1/nothing%0Aelse", None, {}),
        (400, DRAW, {"prompt": "a cat", "kv_transfer_token": "a b"}, {}),  # by the coordinator
        (504, DRAW, {"prompt": "a cat", "timeout_ms": 50, **ENDLESS_DRAWING}, {}),
    ],
)
def test_every_error_is_counted_and_logged_once_under_its_id(server, status, path, body, headers):
    before = errors(server, status)
    response, _ = server.call(path, body, **headers)
    assert response.status == status
    wait_until(lambda: errors(server, status) > before)
    assert errors(server, status) == before + 1
    assert server.log.count(f"request {response.getheader('X-Request-Id')}") == 1
    assert "\nelse" not in server.log


def test_an_error_in_a_stream_is_counted(server):
    before = errors(server, 504)
    body = {"prompt": "a cat", "stream": True, "timeout_ms": 1000, **ENDLESS_DRAWING}
    response, events = server.call(DRAW, body)
    assert (response.status, b'"code":"timeout"' in events) == (200, True)
    wait_until(lambda: errors(server, 504) == before + 1)


def test_health_needs_no_key_and_answers_beside_work(server):
    with server.busy_drawing():
        response, body = server.call("/health", Authorization="", Host="balancer.example")
    assert (response.status, json.loads(body)) == (200, {"status": "ok"})
    server.wait_until_idle()


def test_health_fails_while_triton_does_not_answer_and_logs_why_once(caplog):
    with routes_alone() as (port, _), contextlib.closing(HTTPConnection("127.0.0.1", port, 30)) as connection:
        for _ in range(3):
            connection.request("GET", "/health")
            response = connection.getresponse()
            assert (response.status, json.load(response)) == (503, {"status": "unavailable"})
    assert caplog.text.count("/health fails: ") == 1
