"""What the authors' code computes, through a real Triton server."""

import pytest

from tests.support import reference


@pytest.mark.parametrize("name", reference.CASES)
def test_float32(reference_server, name):
    reference.assert_matches(name, reference_server.client.generate(**reference.request(name)), "float32")
