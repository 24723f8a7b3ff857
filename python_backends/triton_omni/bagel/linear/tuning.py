"""Chooses a projection's kernel from its device and the CPU's instruction set.

Kernels round differently, so nothing is timed: a machine gets the same kernels at every start.
"""

from collections.abc import Callable
from functools import cache
from typing import Literal

import torch
from torch import nn

from triton_omni.api.errors import SetupError
from triton_omni.bagel.linear import Linear, cpu_has
from triton_omni.bagel.linear.packed import (
    BlockedHalfLinear,
    HalfLinear,
    OneDnnLinear,
    PackedLinear,
    WidenedLinear,
)
from triton_omni.bagel.linear.quantised import Fp8Linear, Int7Linear, Int8Linear

# Text weights must be fast on the few rows of a decoding step. Image weights see about a thousand rows.
TokenKind = Literal["text", "image"]

# The fastest kernels for bfloat16, by the first of these instruction sets that the CPU has.
_BFLOAT16_KERNELS: dict[str, dict[TokenKind, type[PackedLinear]]] = {
    "avx512_bf16": {"text": OneDnnLinear, "image": OneDnnLinear},  # AMD from Zen 4, and Xeons with AMX
    "avx512": {"text": HalfLinear, "image": WidenedLinear},  # earlier Xeons, on which MKL is fast
    "any": {"text": HalfLinear, "image": BlockedHalfLinear},
}
_PROBE_TOLERANCE = 0.1  # above any format's rounding, and far below a wrong result


def tune(linear: Linear, quantize: str | None = None, tokens: TokenKind = "text") -> None:
    """Move `linear` to its kernel. Afterwards it cannot be trained or saved."""
    device, dtype = linear.weight.device, linear.weight.dtype
    for kind in _candidates(device, dtype, quantize, tokens):
        if _works(kind.take_over, device, dtype) and kind.can_hold(linear.weight):
            kind.take_over(linear)
            return
    if quantize:
        shape = f"{linear.in_features} by {linear.out_features}"
        raise SetupError(f"quantize is {quantize}, but {device} cannot multiply {shape} weights in it")


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def native_kernels(device: torch.device, dtype: torch.dtype) -> list[type[PackedLinear]]:
    """List the kernels that multiply in `dtype` itself, without converting the weight."""
    packs = device.type == "cpu" and _works(OneDnnLinear.take_over, device, dtype)
    return [OneDnnLinear, PackedLinear] if packs else [PackedLinear]


def _candidates(
    device: torch.device, dtype: torch.dtype, quantize: str | None, tokens: TokenKind
) -> list[type[PackedLinear]]:
    """List the kernels to try, the fastest first."""
    if quantize == "fp8":
        if not has_fp8(device):
            raise SetupError(
                f"quantize is fp8, but {device} is no GPU of compute capability 8.9 or more; use int8"
            )
        return [Fp8Linear]
    if quantize == "int8":
        # On a CPU without VNNI, `Int8Linear` is twenty times as slow as no quantisation.
        return [Int8Linear if device.type == "cuda" or cpu_has("vnni") else Int7Linear]
    if device.type != "cpu":
        return []
    table = _BFLOAT16_KERNELS if dtype == torch.bfloat16 else {}
    preferred = [kernels[tokens] for name, kernels in table.items() if name == "any" or cpu_has(name)]
    return preferred + native_kernels(device, dtype)


@cache
@torch.no_grad()
def _works(take_over: Callable[[Linear], None], device: torch.device, dtype: torch.dtype) -> bool:
    """Check a kernel against plain `linear`. Its operators are private to torch, and need the right CPU."""
    linear = Linear(64, 64, device="meta", dtype=dtype)
    numbers = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    linear.weight, linear.bias = nn.Parameter(numbers / 8), nn.Parameter(numbers[0])
    expected = linear(numbers).float()
    try:
        take_over(linear)
        return bool((linear(numbers).float() - expected).norm() < _PROBE_TOLERANCE * expected.norm())
    except (AttributeError, RuntimeError):
        return False
