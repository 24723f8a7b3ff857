"""The reference cases on a GPU. They run wherever there is one."""

import pytest
import torch

from tests.support import reference
from tests.support.server import Server
from triton_omni import Pipeline, SetupError


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize(
    ("dtype", "ar_device"), [("float32", "cuda"), ("bfloat16", "cuda"), ("float32", "cpu")]
)
def test_the_reference_cases_on_a_gpu(dtype, ar_device):
    flags = ("--dtype", dtype, "--device", "cuda", "--ar-device", ar_device)
    with Server("--model", reference.CHECKPOINT, *flags) as server:
        for name in reference.CASES:
            reference.assert_matches(name, server.client.generate(**reference.request(name)), dtype)


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(SetupError, match="device cuda:99 is not available"):
        Pipeline(reference.CHECKPOINT, device="cuda:99")
