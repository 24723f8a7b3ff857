"""Bodies that are large, slow or never finished."""

import contextlib
import http.client
import json
import select
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.server import wait_until
from tests.system.openai.support import FLAGS, QUICK, OpenAIServer

PATH = "/v1/images/generations"
ORDINARY = {"prompt": "a cat", "size": "16x16", **QUICK}
LARGE_CAPACITY = 700_000  # of a budget of 800,000
HEAD = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\n".encode()
FILE = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'


@pytest.fixture(scope="module")
def patient(small_checkpoint):
    """Nothing times out on it. The last test stops it."""
    limits = ("--body-budget-bytes=800000", "--read-timeout-s=3600")
    with OpenAIServer("--model", small_checkpoint, *FLAGS, *limits) as server:
        yield server


@pytest.fixture(scope="module")
def impatient(small_checkpoint):
    with OpenAIServer("--model", small_checkpoint, *FLAGS, "--read-timeout-s=1") as server:
        yield server


@pytest.fixture
def send():
    with contextlib.ExitStack() as connections:

        def send(server, data):
            connection = socket.create_connection(("127.0.0.1", server.openai_port), timeout=30)
            connections.enter_context(connection).sendall(data)
            return connection

        yield send


def padded(size):
    return json.dumps(ORDINARY).encode().ljust(size)


def half_sent(size, kind="json", declared=LARGE_CAPACITY):
    if kind == "chunked":
        return HEAD + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (size, padded(size))
    head = HEAD + b"Content-Length: %d\r\n" % declared
    if kind == "form":
        return head + b"Content-Type: multipart/form-data; boundary=x\r\n\r\n" + FILE.ljust(size)
    return head + b"\r\n" + padded(size)


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response, json.load(response).get("error")


def readable(connection):
    return select.select([connection], [], [], 0)[0]


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def trickle(connection):
    """Until the server answers or hangs up."""
    with contextlib.suppress(ConnectionError):
        wait_until(lambda: readable(connection) or connection.sendall(b"a"), what="an end to the trickle")


def wait_for_an_empty_budget(server):
    wait_until(lambda: server.call(PATH, padded(LARGE_CAPACITY))[0].status == 200, what="an empty budget")


@pytest.mark.parametrize("kind", ["json", "chunked", "form"])
def test_stalled_uploads_fill_the_budget_but_leave_room_for_small_requests(patient, send, kind):
    older, younger = (send(patient, half_sent(LARGE_CAPACITY - 1, kind)) for _ in range(2))
    response, error = answer(younger)
    assert (response.status, error["code"]) == (503, "overloaded")
    assert int(response.getheader("Retry-After")) > 0
    assert "body_budget_bytes, 800000" in error["message"]

    assert patient.call(PATH, ORDINARY)[0].status == 200
    with pytest.raises(openai.InternalServerError, match="body_budget_bytes"):
        patient.sdk.images.edit(image=bytes(600_000), prompt="bluer")
    assert not readable(older)
    older.close()
    wait_for_an_empty_budget(patient)


def test_declared_lengths_hold_nothing(patient, send):
    for _ in range(12):
        send(patient, HEAD + b"Content-Length: %d\r\n\r\n" % LARGE_CAPACITY)
    assert patient.call(PATH, padded(LARGE_CAPACITY))[0].status == 200


def test_a_body_that_could_never_fit_is_not_told_to_retry(patient):
    response, body = patient.call(PATH, padded(LARGE_CAPACITY + 1))
    assert response.status == 413
    assert b"body_budget_bytes" in body


def test_large_uploads_at_once_all_get_through_by_retrying(patient):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(wait_for_an_empty_budget, [patient] * 4))


@pytest.mark.parametrize("kind", ["json", "chunked", "form", "trickle"])
def test_a_body_that_stalls_or_trickles_gets_408_and_is_closed(impatient, send, kind):
    connection = send(impatient, half_sent(200_000, kind))
    if kind == "trickle":
        trickle(connection)
    response, error = answer(connection)
    assert (response.status, error["code"]) == (408, "request_timeout")
    assert "read_timeout_s" in error["message"]
    assert response.getheader("Connection") == "close"
    assert is_closed(connection)


def test_connections_that_no_route_reads_are_closed_too(impatient, send):
    silent, stalled = send(impatient, b""), send(impatient, HEAD)
    trickle(trickling := send(impatient, HEAD + b"X-Slow: "))

    reused = send(impatient, b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert answer(reused)[0].status == 200
    reused.sendall(HEAD)

    refused = send(impatient, half_sent(100, declared=10**10))
    assert answer(refused)[0].status == 413
    trickle(refused)
    assert all(map(is_closed, (silent, stalled, trickling, reused, refused)))
    assert "Traceback" not in impatient.log


def test_a_slow_upload_and_a_slow_answer_outlast_the_timeout(impatient, send):
    connection = send(impatient, half_sent(10_000, declared=310_000))
    with impatient.busy_drawing():
        for _ in range(30):
            time.sleep(0.1)
            connection.sendall(b" " * 10_000)
        assert answer(connection)[0].status == 200
        impatient.wait_for_requests(1)


def test_the_deadline_starts_at_the_headers(patient, send):
    body = json.dumps({**ORDINARY, "timeout_ms": 1000}).encode()
    head = HEAD + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
    connection = send(patient, head)
    assert connection.recv(100).startswith(b"HTTP/1.1 100 ")  # the headers have been read
    time.sleep(1.1)
    connection.sendall(body)
    response, error = answer(connection)
    assert (response.status, error["code"]) == (504, "timeout")


def test_sigterm_ends_half_sent_requests_and_lets_admitted_ones_finish(patient, send):
    half_sent_bodies = [send(patient, half_sent(1000, kind)) for kind in ("json", "chunked", "form")]
    half_sent_headers = send(patient, HEAD)
    dit = patient.stub("bagel_dit")
    dit.suspend()  # so that the drain cannot end before the refusals have come
    try:
        stream = patient.chat("a cat", stream=True, modalities=["image"], **QUICK)
        patient.process.send_signal(signal.SIGTERM)
        for response, error in map(answer, half_sent_bodies):
            assert (response.status, error["code"]) == (503, "unavailable")
    finally:
        dit.resume()
    assert [chunk for chunk in stream if chunk.modality == "image"]
    assert patient.process.wait(60) == 0
    assert is_closed(half_sent_headers)
    assert "graceful shutdown exceeded" not in patient.log
    assert "Traceback" not in patient.log
