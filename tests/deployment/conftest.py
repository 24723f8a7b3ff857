import pytest

from tests.support import reference
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.export.graphs import write_graphs


@pytest.fixture(scope="session")
def graphs(tmp_path_factory):
    """The reference checkpoint's graphs, in a folder for each dtype."""
    folder = tmp_path_factory.mktemp("graphs")
    for dtype in ("float32", "bfloat16"):
        write_graphs(Checkpoint(reference.CHECKPOINT), folder / dtype, dtype)
    return folder
