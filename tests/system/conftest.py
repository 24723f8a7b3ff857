import pytest

from tests.support import workload
from tests.support.server import Server


@pytest.fixture(scope="session")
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
