import pytest
import torch

from triton_omni.bagel.linear.tuning import has_fp8

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def skip_unless_it_has(device, quantize):
    if quantize == "fp8" and not has_fp8(device):
        pytest.skip("the device has no fp8")
