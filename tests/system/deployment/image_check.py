"""`make image-test`. The file's name keeps it out of `make test`.

IMAGE_TEST_MODEL names a checkpoint folder to mount in place of the demo. IMAGE_TEST_REUSE=1 skips the build.
"""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.server import Server, wait_until
from tests.system.deployment.containers import choose_engine, run

pytestmark = pytest.mark.timeout(3600)

MODEL = os.environ.get("IMAGE_TEST_MODEL")
MOUNT = [f"--volume={os.path.realpath(MODEL)}:/model:ro"] if MODEL else []
MODEL_FLAGS = ["--model=/model"] if MODEL else []


class Container(Server):
    def __init__(self, engine):
        self._engine = engine
        super().__init__(
            "--host=127.0.0.1", "--drain-timeout-s=300", *MODEL_FLAGS, command=engine.server_command(MOUNT)
        )

    def send_sigterm(self):
        self._engine.send_sigterm(self.process)

    def stop(self):
        if self.process.poll() is None:
            self.send_sigterm()
        try:
            return self.process.wait(100)
        finally:
            self.process.kill()

    def health_check(self):
        """The exit status of the image's own check."""
        kind, script = self._engine.config()["Healthcheck"]["Test"]
        assert kind == "CMD-SHELL"
        command = self._engine.beside_server(["sh", "-c", script], [f"--env=HEALTH_URL={self.grpc}"])
        return subprocess.run(command, timeout=120).returncode


@pytest.fixture(scope="module")
def engine():
    engine = choose_engine()
    try:
        if not os.environ.get("IMAGE_TEST_REUSE"):
            engine.build()
        yield engine
    finally:
        engine.close()


def test_the_image_is_small_and_runs_as_an_ordinary_user(engine, capsys):
    script = "import os, torch; print(os.getuid(), torch.version.cuda, *os.listdir('/opt/triton-omni'))"
    user, cuda, *files = run(*engine.command(["python3", "-c", script])).split()
    assert (user, cuda) == ("10001", "None")
    assert not {".git", ".venv", "tests"} & set(files)
    size = engine.size()
    with capsys.disabled():
        print(f"\n{type(engine).__name__} built an image of {size / 1e9:.2f} GB")
    assert size < 2.5e9


def test_it_is_healthy_and_draws_a_picture(engine):
    with Container(engine) as server:
        assert server.health_check() == 0
        result = server.client.generate("a red circle", width=64, height=64, seed=1)
    assert result.image.size == (64, 64)
    if not MODEL:
        red, green, blue = np.asarray(result.image, int)[28:36, 28:36].mean((0, 1))
        assert red > max(green, blue) + 80


def test_sigterm_lets_a_running_request_finish(engine):
    started = threading.Event()
    with Container(engine) as server, ThreadPoolExecutor(1) as pool:
        inputs = {"width": 64, "height": 64, "num_inference_steps": 1000}

        def note(update):
            if update.event == "step":
                started.set()

        drawing = pool.submit(server.client.generate, "a blue square", on_update=note, **inputs)
        assert started.wait(120)
        server.send_sigterm()
        wait_until(lambda: "draining" in server.log, what="draining")
        assert not drawing.done()
        assert drawing.result(300).image.size == (64, 64)
        assert server.process.wait(100) == 0
    assert server.health_check() != 0


def test_the_images_user_can_run_mooncakes_client_and_master(engine):
    script = "python3 -c 'import mooncake.store' && mooncake_master --help | grep rpc_port"
    assert "-rpc_port" in run(*engine.command(["sh", "-c", script]))


def test_doctor_passes_inside(engine):
    assert "nothing is broken" in run(*engine.command(["doctor", *MODEL_FLAGS], MOUNT))
