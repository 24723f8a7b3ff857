"""Retries the VAE when GPU memory runs out. The retry uses the same kernels, so the bytes stay the same."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from triton_omni.api.errors import StageFailed

_log = logging.getLogger(__name__)

_IN_THE_VAE = ContextVar("in_the_vae", default=False)


class VaeOutOfMemory(StageFailed):
    pass


def within_memory(vae: Callable[[], Tensor], make_room: Callable[[], None]) -> Tensor:
    """Run `vae`. If memory runs out, free what can be freed, and run the same once more."""
    entered = _IN_THE_VAE.set(True)
    try:
        try:
            return vae()
        except torch.OutOfMemoryError:
            pass  # retry outside this block, as the traceback keeps the first attempt's tensors alive
        _log.warning("the VAE ran out of GPU memory, and runs again without the resident spans")
        make_room()
        torch.cuda.empty_cache()
        try:
            return vae()
        except torch.OutOfMemoryError as error:
            cause = ". ".join(str(error).split(". ")[:2])  # the rest is a page of statistics
    finally:
        _IN_THE_VAE.reset(entered)
    raise VaeOutOfMemory(
        f"the VAE ran out of GPU memory ({cause}); ask for a smaller picture or fewer sources, "
        "free the GPU of other programs, or restart with a lower --device-memory"
    )


@cache
def forbid_other_convolutions() -> None:
    """Make a convolution of the VAE fail if cuDNN's workspace does not fit.

    PyTorch would catch its allocator's error, take a kernel that rounds differently, and keep that kernel for
    later requests. It does not catch what an observer of the allocator raises.
    """
    if (backend := torch.cuda.get_allocator_backend()) == "native":
        torch._C._cuda_attach_out_of_memory_observer(_interrupt_the_vae)  # type: ignore[attr-defined]
    else:
        _log.warning("with the allocator %s, a lack of GPU memory can change a picture's bytes", backend)


def _interrupt_the_vae(device: int, wanted: int, allowed: int, free: int) -> None:
    if _IN_THE_VAE.get():
        raise torch.OutOfMemoryError(f"cuda:{device} has no room for another {wanted / 1e6:.0f} MB")
