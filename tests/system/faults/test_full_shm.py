"""A /dev/shm that really is full: a small one, which only this server sees."""

import dataclasses
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import reference, small
from tests.support.calls import ROUTES, Bytes, Call
from tests.support.server import IDLE_GAUGES, Server, wait_until
from tests.support.workload import CHAT, EDIT, PICTURE
from triton_omni import Pipeline
from triton_omni.api.errors import StageFailed
from triton_omni.bagel.loading.writer import write_random_checkpoint

PRIVATE_SHM = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
MEGABYTE = 1 << 20

# Its answer is larger than the megabyte that each of Triton's regions starts with.
LARGE = {**PICTURE, "width": 512, "height": 512, "num_inference_steps": 2, "cfg_text_scale": 1.0}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("larger")
    config = dataclasses.replace(small.CONFIG, latent_grid=32)
    write_random_checkpoint(folder, config, reference.CHECKPOINT / "tokenizer.json")
    return folder


@pytest.fixture(scope="module")
def server(checkpoint):
    if not shutil.which("unshare") or subprocess.run([*PRIVATE_SHM, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no private mount namespace")
    flags = ["--dtype", "float32", "--span-cache-bytes", 0]  # a cache would give its room up
    with Server("--model", checkpoint, *flags, wrapper=PRIVATE_SHM) as server:
        yield server
        assert server.log.count("ready on") == 1, "the server had to be restarted"


@pytest.fixture
def leave_free(server):
    shm = Path(f"/proc/{server.process.pid}/root/dev/shm")
    assert shm.stat().st_dev != Path("/dev/shm").stat().st_dev, "never fill the machine's own"

    def fill(free_bytes):
        """Once the server is idle. None frees all again."""
        wait_until(lambda: not any(server.metrics()[gauge] for gauge in IDLE_GAUGES))
        with (shm / "filler").open("wb") as filler:
            if free_bytes is not None:
                os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(shm).free - free_bytes)

    yield fill
    fill(None)
    assert not [path for path in shm.glob("triton-omni-*/*") if len(path.name) == 64]


def assert_advises(error):
    assert isinstance(error, StageFailed), repr(error)
    assert "/dev/shm is full" in str(error)
    assert "--shm-size" in str(error)


@pytest.mark.parametrize("route", ROUTES)
def test_with_no_room_a_picture_fails_with_advice_and_a_chat_is_answered(server, leave_free, route):
    expected = Call(server, route, CHAT).result()
    leave_free(0)
    assert_advises(Call(server, route, PICTURE).error(60))
    assert Call(server, route, CHAT).result(60) == expected
    assert server.is_ready()
    server.client.check_health()


@pytest.mark.parametrize("route", ROUTES)
def test_a_source_that_triton_finds_no_room_for_fails_with_advice(server, leave_free, route):
    leave_free(0)
    source = small.as_file(small.noise_image(size=(1024, 1024)))
    assert "--shm-size" in str(Call(server, route, {**EDIT, "images": [source]}).error(60))
    assert Call(server, route, CHAT).result(60).text


def test_an_answer_is_intact_or_an_error_wherever_the_room_ends(server, checkpoint, leave_free):
    """https://github.com/triton-inference-server/server/issues/8177

    The room goes after the picture is made. Regions never shrink, so each round gets one process further.
    """
    stream, outcomes = server.stub("bagel_stream"), []
    for free_bytes in range(0, 8 * MEGABYTE, MEGABYTE):
        call = Call(server, "grpc_stream", LARGE)
        wait_until(lambda call=call: call.events)
        stream.suspend()
        try:
            leave_free(free_bytes)
        finally:
            stream.resume()
        outcomes.append(call.error(60))
        assert Call(server, "sse", CHAT).result(60).text
        leave_free(None)
        if outcomes[-1] is None and len(outcomes) > 1:
            break
    assert any(outcomes)
    for error in filter(None, outcomes):
        assert_advises(error)
    with Pipeline(checkpoint, dtype="float32") as pipeline:
        assert call.result() == Bytes.of(pipeline.generate(**LARGE, return_latent=True))


def test_the_ensemble_advises_when_a_picture_fits_but_its_answer_would_not(server, leave_free):
    leave_free(3 * MEGABYTE // 2)
    assert_advises(Call(server, "http", LARGE).error(60))
    leave_free(None)
    assert Call(server, "http", LARGE).result().file
