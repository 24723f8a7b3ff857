import contextlib

import pytest

from tests.handoff import workload
from tests.handoff.rig import Rig
from tests.support.server import Server


@pytest.fixture
def make_rig(small_checkpoint, tmp_path_factory):
    with contextlib.ExitStack() as rigs:
        yield lambda checkpoint=small_checkpoint, **settings: rigs.enter_context(
            Rig(checkpoint, tmp_path_factory.mktemp("store"), **settings)
        )


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture(scope="session")
def trigger(small_pipeline):
    return workload.early_trigger(small_pipeline.generate)


@pytest.fixture(scope="package")
def _tight_server(small_checkpoint):
    limits = ["--max-requests", 4, "--max-image-requests", 2, "--kv-cache-tokens", 4096]
    store = ["--kv-store-bytes", workload.ROOM_FOR_ONE_EDIT, "--span-cache-bytes", 0]
    with Server(
        "--model", small_checkpoint, "--dtype", "float32", *limits, *store, *workload.ENDLESS_FLAGS
    ) as server:
        server.first_metrics = server.metrics()
        yield server


@pytest.fixture
def tight_server(_tight_server):
    """It admits four requests, two of them pictures, has room for one edit or `LONG_CHAT`, and no cache."""
    yield _tight_server
    _tight_server.wait_until_idle()
    assert _tight_server.log.count("ready on") == 1, "the server had to be restarted"
