"""Floods, a log that nobody reads, and restarts that fail. The tests share a server, which the last stops."""

import contextlib
import json
import re
import resource
import shutil
import socket
import time

import openai
import psutil
import pytest

from tests.support import reference, routes
from tests.support.footprint import entries
from tests.support.server import START_S, wait_until
from tests.support.trtllm_stand_in.environment import with_stand_in
from tests.system.openai.support import FLAGS, OpenAIServer
from tests.system.openai.test_lifecycle import endless_stream

DESCRIPTORS, FLOOD = 1024, 1100
CRASHER = b"[" * 20_000_000


class ConfinedServer(OpenAIServer):
    """It has few descriptors, a log reader that can be stopped, and an engine that it could give up."""

    def __init__(self, folder):
        self.checkpoint = shutil.copytree(reference.CHECKPOINT, folder / "weights")
        confine = f'ulimit -n {DESCRIPTORS} && exec "$@" 2> >(exec cat)'
        wrapper = ["bash", "-c", confine, "bash", *with_stand_in(folder)]
        engine = "--ar-engine=auto", "--device=cpu", "--kv-cache-tokens=256"
        super().__init__(
            "--model", self.checkpoint, *FLAGS, *engine, "--read-timeout-s=3600", wrapper=wrapper
        )

    def child(self, name):
        (child,) = [each for each in psutil.Process(self.process.pid).children() if each.name() == name]
        return child

    def engine(self):
        return self.chat("hello", max_tokens=2).info["fingerprint"]["engine"]

    def health(self):
        return self.call("/health")[0].status

    def wait_for_log(self, words, since):
        wait_until(lambda: words in self.log[since:] or self.process.poll() is not None, START_S, words)
        assert self.process.poll() is None, self.log[-2000:]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ConfinedServer(tmp_path_factory.mktemp("confined")) as server:
        yield server


@contextlib.contextmanager
def flood(port):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as connections:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2 * FLOOD), limits[1]))
        connections.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(FLOOD):
            connections.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
        yield


@contextlib.contextmanager
def without_weights(server):
    away = server.checkpoint.rename(server.checkpoint.with_name("away"))
    try:
        yield
    finally:
        away.rename(server.checkpoint)


def test_idle_connections_cut_no_stream_and_hold_up_no_client_and_no_restart(server):
    mark, stream = len(server.log), endless_stream(server)
    with flood(server.openai_port):
        assert server.engine() == "trtllm"
        assert server.metrics()["requests_in_flight"] == 1
        assert len(server.log[mark:].splitlines()) < 10

        server.child("tritonserver").suspend()
        with pytest.raises(openai.APIError, match=r"^tritonserver: it died or stopped answering"):
            list(stream)
        server.wait_for_log("triton-omni: ready on", mark)
        assert server.health() == 200
    assert re.findall(r"(\w+) has died", server.log[mark:]) == ["tritonserver"]
    assert server.log.count("the OpenAI port is at its limit") == 1


def test_idle_connections_to_triton_cost_one_line_and_no_restart(server):
    mark = len(server.log)
    with flood(server.http_port):
        wait_until(lambda: re.search("no file descriptors|Too many open files", server.log[mark:]))
    wait_until(lambda: server.is_ready() and server.health() == 200)
    assert server.log[mark:].count("descriptors left") == 1
    assert server.log.count("Error from accept", mark) == 0
    assert "has died" not in server.log[mark:]


def test_a_log_reader_that_stalls_holds_up_no_request(server):
    reader, mark = server.child("cat"), len(server.log)
    reader.suspend()
    try:
        for _ in range(400):  # more than a pipe holds
            assert server.call(f"/{'x' * 100}", **{"X-Request-Id": "y" * 120})[0].status == 404
        assert server.engine() == "trtllm"
        assert server.health() == 200
    finally:
        reader.resume()
    wait_until(lambda: server.log.count("y" * 120, mark) == 400, what="every line")
    assert server.metrics()["log_lines_dropped_total"] == 0


def test_deep_nesting_is_refused_by_name_where_we_parse_it(server):
    nested = '[{"role": "user", "content": "hi", "audio": ' + "[" * 20_000
    status, answer = routes.generate(server, {"text_input": "hi", "modality": "text", "messages": nested})
    assert status != 200
    assert re.search("invalid_argument: messages must be .* recursion depth", answer["error"])
    for body, status, words in (b"[" * 20_000, 400, "recursion depth"), (CRASHER, 413, "JSON values"):
        response, answer = server.call("/v1/chat/completions", body)
        assert response.status == status
        assert words in json.loads(answer)["error"]["message"]
    for depth in range(950, 1000):  # around Python's limit, where the parser may take what a check cannot
        body = b'{"prompt": "a cat", "seed": %b%b}' % (b"[" * depth, b"]" * depth)
        assert server.call("/v1/images/generations", body)[0].status == 400


def test_a_restart_is_tried_until_it_works_and_keeps_the_engine(server):
    launcher, mark = psutil.Process(server.process.pid), len(server.log)
    folders = entries(server.run_folder)
    with without_weights(server):
        with pytest.raises(ConnectionError):  # no flag of this Triton's limits a body or its nesting
            routes.post(server.http, "/v2/models/bagel/generate", CRASHER)
        server.wait_for_log("tritonserver has died", mark)
        server.wait_for_log("did not restart; trying again in 1 s", mark)
        with socket.create_server(("127.0.0.1", server.metrics_port)):
            server.wait_for_log(f"cannot listen on 127.0.0.1:{server.metrics_port}", mark)
            assert not server.is_ready()
            assert server.health() == 503
            error = json.loads(server.call("/v1/models")[1])["error"]
            assert error["message"].startswith("tritonserver: it died")
            assert [child.name() for child in launcher.children(recursive=True)] == ["cat"]
            launcher.rlimit(resource.RLIMIT_NOFILE, (3, DESCRIPTORS))
    try:
        server.wait_for_log("Too many open files", mark)
    finally:
        launcher.rlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    server.wait_for_log("triton-omni: ready on", mark)
    assert server.engine() == "trtllm"
    assert not any(path.exists() for path in folders)


def test_a_moment_without_descriptors_is_no_death(server):
    launcher, mark = psutil.Process(server.process.pid), len(server.log)
    launcher.rlimit(resource.RLIMIT_NOFILE, (3, DESCRIPTORS))
    try:
        server.wait_for_log("cannot watch the server for now", mark)
        time.sleep(2)  # more checks than a silent model may miss
    finally:
        launcher.rlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    assert server.health() == 200
    assert "has died" not in server.log[mark:]


def test_sigterm_between_two_tries_ends_it_with_0(server):
    mark = len(server.log)
    with without_weights(server):
        server.child("tritonserver").kill()
        server.wait_for_log("did not restart; trying again in 1 s", mark)
        assert server.stop() == 0
