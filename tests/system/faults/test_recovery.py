"""Processes that die or fall silent. https://github.com/triton-inference-server/server/issues/8604"""

import contextlib
import fcntl
import os
import secrets
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.support.calls import ROUTES, STREAMS, Bytes, Call
from tests.support.footprint import entries
from tests.support.server import Server, wait_until
from tests.support.workload import EDIT, ENDLESS_FLAGS, ENDLESS_PICTURE, LONG_CHAT
from triton_omni.api.errors import RequestError, StageFailed

FAIL_WITHIN_S, RESTORE_WITHIN_S = 15, 90


def start(checkpoint):
    return Server("--model", checkpoint, "--dtype", "float32", *ENDLESS_FLAGS)


def is_gone(process):
    try:
        return not process.is_running() or (
            process.status() == psutil.STATUS_ZOMBIE and process.num_threads() < 2
        )
    except psutil.NoSuchProcess:
        return True


def is_healthy(server):
    try:
        server.client.check_health(timeout_s=2)
    except (RequestError, ConnectionError):
        return False
    return True


@pytest.fixture(scope="module")
def server(small_checkpoint):
    with start(small_checkpoint) as server:
        yield server


@pytest.fixture(scope="module")
def neighbour(small_checkpoint):
    """A second server on this host. The last test breaks it."""
    with Server("--model", small_checkpoint, "--drain-timeout-s", 0) as server:
        yield server


@pytest.mark.parametrize(
    ("part", "blow"),
    [
        ("ar", signal.SIGKILL),
        ("dit", signal.SIGKILL),
        ("coordinator", signal.SIGKILL),
        ("dit", signal.SIGSTOP),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_requests_fail_by_name_and_the_server_is_restored(server, small_pipeline, part, blow):
    starts, folder = server.log.count("ready on"), server.run_folder
    family = psutil.Process(server.process.pid).children(recursive=True)
    inputs, event = (LONG_CHAT, "text") if part == "ar" else (ENDLESS_PICTURE, "step")
    calls = [Call(server, "sse", inputs).wait_for(event)]  # pictures are drawn in order
    calls += [Call(server, route, inputs) for route in ROUTES if route != "sse"]
    wait_until(lambda: server.metrics()["requests_in_flight"] == len(calls))
    assert is_healthy(server)

    server.stub(f"bagel_{part}").send_signal(blow)
    struck = time.monotonic()
    for call in calls:
        error = call.error(struck + FAIL_WITHIN_S - time.monotonic())
        if part == "coordinator" and call.route not in STREAMS:
            # Only the process that died could have answered, so the connection is closed.
            assert isinstance(error, ConnectionError), repr(error)
        else:
            assert str(error).startswith(f"{StageFailed.code}: {part}: "), repr(error)
    failed = time.monotonic()
    assert not is_healthy(server)
    wait_until(lambda: not server.is_ready(), what="a drop in readiness")
    dropped = time.monotonic()

    wait_until(lambda: server.log.count("ready on") > starts, struck + RESTORE_WITHIN_S - time.monotonic())
    times = [f"{moment - struck:.1f} s" for moment in (failed, dropped, time.monotonic())]
    print(f"{part} {blow.name}: failed, not ready, restored after", *times)
    assert server.is_ready()
    assert is_healthy(server)
    assert Call(server, "sse", EDIT).result() == Bytes.of(small_pipeline.generate(**EDIT, return_latent=True))
    server.wait_until_idle()
    assert entries(folder) == []
    assert all(map(is_gone, family))


def test_a_frozen_preprocess_drops_readiness_and_is_replaced(server):
    starts = server.log.count("ready on")
    server.stub("bagel_preprocess").suspend()
    wait_until(lambda: not server.is_ready(), 60, "a drop in readiness")
    wait_until(lambda: server.log.count("ready on") == starts + 1, RESTORE_WITHIN_S)
    assert "preprocess has died or stopped answering" in server.log
    assert Call(server, "http", EDIT).result().file


def test_the_next_start_removes_a_killed_servers_leftovers_and_nobody_elses(
    server, neighbour, small_checkpoint, request
):
    call = Call(server, "sse", ENDLESS_PICTURE).wait_for("step")
    folder, launcher = server.run_folder, psutil.Process(server.process.pid)
    family = launcher.children(recursive=True)
    strangers = [Path(f"/dev/shm/{name}-{secrets.token_hex(4)}") for name in ("triton-omni", "unrelated")]
    for stranger in strangers:
        stranger.write_text("keep")
        request.addfinalizer(stranger.unlink)
    its_entries = entries(neighbour.run_folder)

    lock = os.open(folder, os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_SH)  # or any other start on this machine could remove them unseen
        server.stub("bagel_dit").suspend()  # as one that waits for its dead server, it cannot end itself
        launcher.kill()
        wait_until(lambda: all(map(is_gone, family)), what="the end of every process")
        assert isinstance(call.error(), ConnectionError)
        assert len(entries(folder)) > 1
        assert any(len(path.name) == 64 for path in folder.iterdir())
    finally:
        os.close(lock)

    with start(small_checkpoint):
        assert entries(folder) == []
    assert [stranger.read_text() for stranger in strangers] == ["keep", "keep"]
    assert entries(neighbour.run_folder) == its_entries
    assert Call(neighbour, "http", EDIT).result().file


def test_health_names_a_model_that_is_stuck(neighbour):
    for model in "stream", "postprocess":  # Triton kills the second on finding it stuck
        neighbour.client.check_health()
        stub = neighbour.stub(f"bagel_{model}")
        stub.suspend()
        with pytest.raises(StageFailed, match=model):
            neighbour.client.check_health()
        with contextlib.suppress(psutil.NoSuchProcess):
            stub.resume()
