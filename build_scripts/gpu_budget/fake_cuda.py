"""Fake CUDA tensors, with sizes but no memory, on any build of torch. The patch cannot be undone."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar
from unittest import mock

import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from triton_omni.bagel.layers.kernels import Kernels
from triton_omni.bagel.linear import Linear
from triton_omni.bagel.linear.quantised import Fp8Linear
from triton_omni.bagel.model.transformer import Expert

GPU = torch.device("cuda", 0)

_Model = TypeVar("_Model", bound=nn.Module)


@contextmanager
def fake_h100() -> Iterator[None]:
    # Indexing and copying take a device guard, which needs a driver. CUDA gets the CPU's, which does nothing.
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]
    answers = {
        **dict.fromkeys(("Event", "Stream", "stream", "current_stream", "graph_pool_handle"), mock.DEFAULT),
        "mem_get_info": lambda _: (80 << 30, 80 << 30),
        "get_device_capability": lambda _: (9, 0),
    }
    with (
        mock.patch.multiple(torch.cuda, **answers),
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.no_grad(),
    ):
        yield


def place(model: _Model, kernels: Kernels, fp8: bool) -> _Model:
    """Give a model from the meta device fake weights, as the loader would leave them."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            fake = torch.empty(weight.shape, dtype=torch.bfloat16, device=GPU)
            setattr(module, name, nn.Parameter(fake, requires_grad=False))
    for expert in (module for module in model.modules() if isinstance(module, Expert)):
        expert.kernels = kernels
        for linear in expert.modules():
            if fp8 and isinstance(linear, Linear):
                Fp8Linear.take_over(linear)
    return model
