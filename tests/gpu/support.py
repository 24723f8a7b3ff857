import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def skip_unless_it_has(device, quantize):
    if quantize == "fp8" and (device.type == "cpu" or torch.cuda.get_device_capability(device) < (8, 9)):
        pytest.skip("the device has no fp8")
