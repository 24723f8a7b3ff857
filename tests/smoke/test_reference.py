"""What the authors' code computes, through a real Triton server."""

import pytest

from tests.support import reference
from tests.support.server import Server


@pytest.fixture(scope="module")
def reference_server():
    with Server("--model", reference.CHECKPOINT, "--dtype", "float32") as server:
        yield server


@pytest.mark.parametrize("name", reference.CASES)
def test_float32(reference_server, name):
    reference.assert_matches(name, reference_server.client.generate(**reference.request(name)), "float32")


@pytest.mark.parametrize("name", reference.INTERLEAVED)
@pytest.mark.parametrize(
    "mode", [{}, {"kv_transfer_criteria": "special_token", "stop_after_transfer": False}]
)
def test_interleaved(reference_server, name, mode):
    reference.assert_parts_match(name, reference_server.client.generate(**reference.request(name), **mode))
