"""The CUDA calls that TensorRT needs: the GPU's name, and a stream to work on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from triton_omni.api.errors import SetupError
from triton_omni.device.streams import stream_for


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        raise SetupError(f"TensorRT plans need a GPU, but the device is {device}")
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"


@contextmanager
def working_on(device: torch.device) -> Iterator[int]:
    """Make `device` current, and yield a stream that starts after torch's work and ends with the block."""
    with torch.cuda.device(device):
        stream = stream_for("tensorrt", device)  # TensorRT warns of the default stream
        stream.wait_stream(torch.cuda.current_stream())
        try:
            yield stream.cuda_stream
        finally:
            stream.synchronize()
