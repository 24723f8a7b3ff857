"""Triton's own scheduling parameters, the place in the queue, and costly files, through a server."""

import json
import subprocess

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import hostile_files, routes
from tests.support.calls import ROUTES, Call
from tests.support.server import COMMAND, wait_until
from tests.support.workload import CHAT, ENDLESS_PICTURE, LONG_CHAT, PICTURE
from triton_omni import InvalidArgument, Timeout

LATE = "the request ran past timeout_ms, 150"


@pytest.mark.parametrize(("microseconds", "own"), [(150_000, {}), (10**9, {"timeout_ms": 150})])
def test_tritons_timeout_parameter_is_a_deadline_and_the_shorter_one_holds(tight_server, microseconds, own):
    inputs = {**LONG_CHAT, **own}
    assert LATE in routes.infer(tight_server, inputs, parameters={"timeout": microseconds})[1]["error"]
    assert (
        LATE in routes.generate(tight_server, {**inputs, "parameters": {"timeout": microseconds}})[1]["error"]
    )
    assert LATE in routes.generate_stream(tight_server, {**inputs, "timeout": microseconds})[-1]["error"]
    with pytest.raises(InferenceServerException, match=LATE):
        routes.grpc_infer(tight_server, inputs, timeout=microseconds)


def test_priority_is_read_as_an_input_or_as_a_parameter_of_generate(tight_server):
    for given in {"priority": 1}, {"parameters": {"priority": 1}}:
        info = json.loads(routes.generate(tight_server, {**PICTURE, **given})[1]["info"])
        assert info["request"]["priority"] == 1


def test_the_command_shows_its_place_in_the_queue(tight_server, tmp_path):
    first = Call(tight_server, "grpc_stream", ENDLESS_PICTURE).wait_for("step")
    flags = ["--url", tight_server.grpc, "-o", tmp_path / "cat.png", "--priority", "5", "--width", "16"]
    with (log := tmp_path / "log").open("w") as errors:
        command = subprocess.Popen([*COMMAND, "generate", "a cat", *flags, "--height", "16"], stderr=errors)
    try:
        wait_until(lambda: "queued, pictures ahead: 1" in log.read_text(), 60)
        first.cancel()
        assert command.wait(60) == 0
    finally:
        first.cancel()
        command.kill()
    assert "denoising: 100%" in log.read_text()


@pytest.mark.parametrize("route", ROUTES)
def test_a_costly_file_ends_by_its_deadline_on_every_route(small_server, route):
    slow = Call(small_server, route, {**CHAT, "images": [hostile_files.padded_png()], "timeout_ms": 300})
    thin = Call(small_server, route, {**CHAT, "images": [hostile_files.thin_png(100_000)]})
    assert isinstance(slow.error(), Timeout)
    assert isinstance(thin.error(), InvalidArgument)
    small_server.wait_until_idle()
