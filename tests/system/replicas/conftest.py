import os
import shutil

import pytest

from tests.support.footprint import entries
from tests.support.server import wait_until
from tests.support.workload import ENDLESS_FLAGS
from tests.system.openai.support import OpenAIServer


@pytest.fixture(scope="package")
def checkpoint(small_checkpoint, tmp_path_factory):
    return shutil.copytree(small_checkpoint, tmp_path_factory.mktemp("replicas") / "weights")


@pytest.fixture(scope="package")
def server(checkpoint):
    """It has two DiT replicas, the OpenAI routes, room for uploads and no span cache."""
    flags = "--dtype", "float32", "--dit-device", "cpu", "--dit-device", "cpu", "--span-cache-bytes", 0
    flags += "--max-adapter-bytes", "1MB"
    # Sleeping threads give the same bytes as spinning ones, and leave the cores to the other replica.
    environment = {**os.environ, "OMP_WAIT_POLICY": "passive"}
    with OpenAIServer("--model", checkpoint, *flags, *ENDLESS_FLAGS, env=environment) as server:
        folder = server.run_folder
        server.client.check_health()
        wait_until(lambda: server.metrics()['replicas{stage="dit"}'] == 2)
        yield server
    assert server.process.returncode == 0
    assert entries(folder) == []
