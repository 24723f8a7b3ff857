"""SIGTERM."""

import re
import signal
from pathlib import Path

import pytest

from tests.support.calls import ROUTES, Bytes, Call
from tests.support.footprint import entries
from tests.support.server import Server, wait_until
from tests.support.workload import CHAT, EDIT, ENDLESS_FLAGS, ENDLESS_PICTURE, ROOM_FOR_ONE_EDIT
from triton_omni.api.errors import Overloaded, Timeout
from triton_omni.serving.common.loaded_models import DrainMark


def start(checkpoint, *flags, wrapper=()):
    store = ["--kv-store-bytes", ROOM_FOR_ONE_EDIT]
    return Server(
        "--model", checkpoint, "--dtype", "float32", *store, *ENDLESS_FLAGS, *flags, wrapper=wrapper
    )


def test_admitted_requests_finish_on_every_route_and_new_ones_are_refused(small_checkpoint, small_pipeline):
    expected = Bytes.of(small_pipeline.generate(**EDIT, return_latent=True))
    with start(small_checkpoint) as server:
        folder = server.run_folder
        ahead = Call(server, "sse", ENDLESS_PICTURE).wait_for("step")  # so that all their work is still to do
        calls = [Call(server, route, EDIT) for route in ROUTES]
        wait_until(lambda: server.metrics()['requests_waiting{stage="store"}'] == len(calls))
        assert not DrainMark(folder).is_set()
        server.process.terminate()
        wait_until(DrainMark(folder).is_set)  # which `is_ready` reports, to a Triton that asks
        wait_until(lambda: Call(server, "http", CHAT).error())
        for route in ROUTES:
            error = Call(server, route, CHAT).error()
            assert isinstance(error, Overloaded)
            assert "shutting down" in str(error)
        with pytest.raises(Overloaded, match="shutting down"):
            server.client.check_health()
        ahead.cancel()
        assert [call.result() for call in calls] == [expected] * len(calls)
        assert server.process.wait(60) == 0
    assert entries(folder) == []
    assert "Signal (11)" not in server.log


def test_requests_that_outlast_the_drain_fail_by_name(small_checkpoint):
    with start(small_checkpoint, "--drain-timeout-s", 0.5, wrapper=["nohup"]) as server:
        folder = server.run_folder
        server.process.send_signal(signal.SIGHUP)  # a drain would refuse these calls, or end them
        calls = [Call(server, route, ENDLESS_PICTURE) for route in ROUTES]
        wait_until(lambda: server.metrics()["requests_in_flight"] == len(calls))
        ignored = re.search(r"SigIgn:\s*(\w+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
        assert int(ignored, 16) >> (signal.SIGHUP - 1) & 1
        server.process.terminate()
        for call in calls:
            assert isinstance(call.error(), Timeout), repr(call.error())
            assert "drain_timeout_s, 0.5" in str(call.error())
        assert server.process.wait(60) == 0
    assert entries(folder) == []
