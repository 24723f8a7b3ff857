"""Connections to the OpenAI port that stall or exceed its limit, with and without TLS."""

import asyncio
import contextlib
import http.client
import resource
import select
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tests.support.certificates import Authority
from tests.support.server import wait_until
from tests.system.openai.support import routes_alone
from triton_omni.serving.openai import app
from triton_omni.serving.openai.http import connections
from triton_omni.serving.openai.server import serve_http
from triton_omni.settings import Settings

DESCRIPTORS, LIMIT = 16, 4
GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST = b"POST /v1/images/edits HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n"


class Port:
    def __init__(self, cleanup, tls, settings):
        self._cleanup, self._tls = cleanup, tls
        self.running = cleanup.enter_context(contextlib.ExitStack())
        self._port, _ = self.running.enter_context(routes_alone(**settings))

    def connect(self, data=None):
        """Without `data`, not even a handshake is begun."""
        client = self._cleanup.enter_context(socket.create_connection(("127.0.0.1", self._port), 20))
        if data is not None:
            if self._tls:
                client = self._tls.wrap_socket(client, server_hostname="localhost")
            self._cleanup.enter_context(client).sendall(data)
        return client


@pytest.fixture(params=["plain", "tls"])
def open_port(request, tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (DESCRIPTORS, DESCRIPTORS))
    tls, files = None, {}
    if request.param == "tls":
        authority = Authority(tmp_path)
        chain, key = authority.issue("server", "localhost")
        tls, files = authority.client_context(), {"ssl_certfile": str(chain), "ssl_keyfile": str(key)}
    with contextlib.ExitStack() as cleanup:
        yield lambda timeout_s=3600: Port(cleanup, tls, {"read_timeout_s": timeout_s, **files})


def response_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


def is_closed(client):
    hangup = select.poll()
    hangup.register(client, select.POLLRDHUP)
    return bool(hangup.poll(0))


@pytest.mark.parametrize(
    "sent", [None, GET[:20], POST % 1000 + b"\r\n{"], ids=["nothing", "half_a_head", "half_a_body"]
)
def test_those_that_have_stalled_longest_make_room(open_port, sent):
    port = open_port()
    idle = [port.connect(sent) for _ in range(LIMIT + 3)]
    assert response_on(port.connect(GET)).status == 200
    wait_until(lambda: all(map(is_closed, idle[:3])), 10, "the end of the oldest")
    assert not is_closed(idle[-1])


def test_a_stream_is_never_cut_and_newcomers_wait_for_its_end(open_port, monkeypatch):
    finish = threading.Event()

    async def events():
        yield b"first "
        while not finish.is_set():
            await asyncio.sleep(0.02)
        yield b"last"

    monkeypatch.setattr(app, "FileResponse", lambda _: StreamingResponse(events()))
    port = open_port()
    try:
        streams = [response_on(port.connect(GET)) for _ in range(LIMIT + 1)]
        newcomer = port.connect()
        newcomer.sendall(b"junk\r\n\r\n")  # it is refused as soon as it is let in
        assert not select.select([newcomer], [], [], 1.5)[0]
    finally:
        finish.set()
    assert [stream.read() for stream in streams] == [b"first last"] * len(streams)
    wait_until(lambda: is_closed(newcomer))


def test_an_answer_that_is_still_being_read_is_not_cut(open_port, monkeypatch):
    answer = bytes(16 << 20)  # more than the kernel's buffers take
    monkeypatch.setattr(app, "FileResponse", lambda _: Response(answer))
    port = open_port()
    slow = response_on(port.connect(GET))
    idle = [port.connect() for _ in range(LIMIT + 1)]
    wait_until(lambda: is_closed(idle[0]), 10, "the end of the oldest")
    assert slow.read() == answer


def test_those_that_take_nothing_of_their_answers_make_room(open_port, monkeypatch):
    monkeypatch.setattr(connections, "_UNREAD_GRACE_S", 1)
    monkeypatch.setattr(app, "FileResponse", lambda _: Response(bytes(1 << 20)))
    port = open_port()
    for _ in range(LIMIT + 1):
        port.connect(GET * 32)
    assert response_on(port.connect(GET)).status == 200


def test_a_silent_connection_is_closed_after_the_read_timeout(open_port):
    silent = open_port(timeout_s=0.2).connect()
    wait_until(lambda: is_closed(silent), 10, "its end")


def test_a_refused_body_may_go_on_arriving_beyond_the_read_timeout(open_port):
    client = open_port(timeout_s=1).connect(POST % 10**10 + b"\r\n")
    for _ in range(20):
        time.sleep(0.1)
        client.sendall(bytes(10_000))
    assert b"request_too_large" in response_on(client).read()
    assert not select.select([client], [], [], 0)[0]
    assert client.recv(1) == b""


def test_an_answer_that_is_read_late_outlasts_the_read_timeout(open_port, monkeypatch):
    answer = bytes(16 << 20)
    monkeypatch.setattr(app, "FileResponse", lambda _: Response(answer))
    late = response_on(open_port(timeout_s=0.5).connect(GET))
    time.sleep(1)
    assert late.read() == answer


def test_an_answer_that_is_read_late_outlasts_the_end_of_the_server(open_port, monkeypatch):
    answer = bytes(16 << 20)
    monkeypatch.setattr(app, "FileResponse", lambda _: Response(answer))
    port = open_port()
    late = response_on(port.connect(GET))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(port.running.close)
        time.sleep(0.5)
        assert late.read() == answer


def test_a_client_that_never_reads_gives_its_share_of_the_budget_back():
    async def stream(scope, receive, send):
        await Request(scope, receive).body()
        await send({"type": "http.response.start", "status": 200})
        for _ in range(32):  # more than the kernel's buffers take
            await send({"type": "http.response.body", "body": bytes(1 << 20), "more_body": True})
        await send({"type": "http.response.body"})

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        client.sendall(POST % 1000 + b"\r\n" + bytes(1000))
        with serve_http(stream, Settings(read_timeout_s=0.1), listener, threading.Event()) as uploads:
            wait_until(lambda: [upload.size for upload in uploads.in_flight] == [1000], 20, "the charge")
            wait_until(lambda: not uploads.in_flight, 20, "the release")


def test_a_forms_files_take_no_descriptors(open_port, monkeypatch):
    rolled = []
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", lambda file: rolled.append(file))
    file = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + bytes(2 << 20)
    body = file + b"\r\n--x--\r\n"
    head = POST % len(body) + b"Content-Type: multipart/form-data; boundary=x\r\n\r\n"
    assert b"prompt" in response_on(open_port().connect(head + body)).read()
    assert not rolled
