"""These tests use a GPU if there is one. Otherwise the fused kernels run in Triton's interpreter."""

import pytest

from triton_omni.bagel.loading.loader import choose_device


@pytest.fixture(scope="session")
def device():
    return choose_device(None)
