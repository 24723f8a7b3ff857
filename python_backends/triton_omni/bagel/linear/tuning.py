"""Moves a projection to the fastest kernel that its device has. It can then not be trained or saved."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import nn

from triton_omni.api.errors import SetupError
from triton_omni.bagel.linear import Linear, cpu_has
from triton_omni.bagel.linear.choices import chosen
from triton_omni.bagel.linear.packed import (
    BlockedHalfLinear,
    HalfLinear,
    OneDnnLinear,
    PackedLinear,
    PlainLinear,
)
from triton_omni.bagel.linear.quantised import Fp8Linear, Int7Linear, Int8Linear
from triton_omni.bagel.linear.timing import Workload
from triton_omni.bagel.linear.widened import WidenedLinear, WidenedOneDnnLinear

_PROBE_TOLERANCE = 0.1  # above any format's rounding, and far below a wrong result
_WORTH_TIMING = 1 << 20  # weights; a model with no such projection starts without waiting for it


def tune(linear: Linear, quantize: str | None = None, workload: Workload = "text") -> None:
    device, dtype = linear.weight.device, linear.weight.dtype
    if device.type == "meta":
        return
    kinds = tuple(
        kind for kind in _candidates(device, dtype, quantize) if _works(kind.take_over, device, dtype)
    )
    if len(kinds) > 1 and linear.weight.numel() >= _WORTH_TIMING:
        choices = chosen(kinds, dtype, torch.get_num_threads())  # type: ignore[arg-type]  # classes do hash
        kinds = choices[workload], *kinds
    for kind in kinds:
        if kind.can_hold(linear.weight):
            # The timed projection is narrower than a block, so its time stands for both.
            (BlockedHalfLinear if kind is HalfLinear and workload == "image" else kind).take_over(linear)
            return
    if quantize:
        shape = f"{linear.in_features} by {linear.out_features}"
        raise SetupError(f"quantize is {quantize}, but {device} cannot multiply {shape} weights in it")


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def native_kernels(device: torch.device, dtype: torch.dtype) -> list[type[PackedLinear]]:
    """Those that multiply in `dtype` itself."""
    packs = device.type == "cpu" and _works(OneDnnLinear.take_over, device, dtype)
    return [OneDnnLinear, PlainLinear] if packs else [PlainLinear]


def _candidates(
    device: torch.device, dtype: torch.dtype, quantize: str | None
) -> Iterator[type[PackedLinear]]:
    """The first that works is the default, for where nothing is timed or no other is clearly faster."""
    if quantize == "fp8":
        if not has_fp8(device):
            raise SetupError(
                f"quantize is fp8, but {device} is no GPU of compute capability 8.9 or more; use int8"
            )
        yield Fp8Linear
    elif quantize == "int8":
        # On any other CPU, `Int8Linear` is twenty times as slow as no quantisation.
        yield Int8Linear if device.type == "cuda" or cpu_has("vnni") else Int7Linear
    elif device.type == "cpu":
        if dtype == torch.bfloat16 and not cpu_has("avx512_bf16"):
            yield HalfLinear
        yield from native_kernels(device, dtype)
        if dtype == torch.bfloat16:
            if cpu_has("avx512_bf16"):  # oneDNN may have been told not to use them
                yield HalfLinear
            yield from (WidenedOneDnnLinear, WidenedLinear)


@cache
@torch.no_grad()
def _works(take_over: Callable[[Linear], None], device: torch.device, dtype: torch.dtype) -> bool:
    """The operators are private to torch and need the right hardware, so try them before trusting them."""
    linear = Linear(64, 64, device="meta", dtype=dtype)
    numbers = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    linear.weight, linear.bias = nn.Parameter(numbers / 8), nn.Parameter(numbers[0])
    expected = linear(numbers).float()
    try:
        take_over(linear)
        return bool((linear(numbers).float() - expected).norm() < _PROBE_TOLERANCE * expected.norm())
    except (AttributeError, RuntimeError):
        return False
