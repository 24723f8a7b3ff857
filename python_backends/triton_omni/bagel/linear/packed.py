"""A CPU's kernels for projections. Each stores the weight once, in the layout that it reads."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.bagel.linear import Linear

_HALF_OUTPUTS = 8192
_BLOCK_OUTPUTS = 512
_MOST_ROWS = 2048  # this bounds the activations; more rows would save little of the widening's cost

_own = threading.local()  # in one process, both stages multiply by the text expert at once


class PackedLinear(Linear):
    """The base of all kernels. It runs PyTorch's own `linear`, and so is also the last resort."""

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        return True

    @classmethod
    def take_over(cls, linear: Linear) -> None:
        linear.__class__ = cls
        assert isinstance(linear, cls)
        linear._pack(linear.weight.detach())
        del linear.weight

    def _pack(self, weight: Tensor) -> None:
        self._packed: Any = weight  # each kernel has its own type

    def _multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._packed, self.bias)


class OneDnnLinear(PackedLinear):
    def _pack(self, weight: Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 256)

    def _multiply(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._packed, self.bias, "none", [], "")
        return y


class HalfLinear(PackedLinear):
    """Multiplies in float32, which is several times as fast on a CPU without bfloat16 instructions.

    FBGEMM keeps the weight in float16, so the model keeps its size, and widens it in registers.
    """

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        """float16 has less range. Within these bounds no weight changes by 2⁻¹⁶ of the largest."""
        return 2**-8 <= max(abs(float(end)) for end in weight.detach().aminmax()) <= 2**15

    def _pack(self, weight: Tensor) -> None:
        bias = None if self.bias is None else self.bias.detach().float()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)

    def _multiply(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16(x.float(), self._packed)
        return y.to(x.dtype)


class BlockedHalfLinear(HalfLinear):
    """Splits a wide weight into blocks. That doubles FBGEMM's speed on many rows, but slows decoding."""

    def _pack(self, weight: Tensor) -> None:
        blocks = weight.split(_HALF_OUTPUTS)
        biases = (
            [None] * len(blocks) if self.bias is None else self.bias.detach().float().split(_HALF_OUTPUTS)
        )
        pack = torch.ops.quantized.linear_prepack_fp16
        self._packed = [pack(block.float(), bias) for block, bias in zip(blocks, biases, strict=True)]

    def _multiply(self, x: Tensor) -> Tensor:
        wide, y = x.float(), x.new_empty(len(x), self.out_features)
        for block, outputs in zip(self._packed, y.split(_HALF_OUTPUTS, 1), strict=True):
            outputs.copy_(torch.ops.quantized.linear_dynamic_fp16(wide, block))
        return y


class WidenedLinear(PackedLinear):
    """Widens bfloat16 weights to float32 at each call, for PyTorch's BLAS. It pays only on many rows."""

    def most_rows(self, device: torch.device) -> int | None:
        return _MOST_ROWS

    def _multiply(self, x: Tensor) -> Tensor:
        wide, y = x.float(), x.new_empty(len(x), self.out_features)
        for start in range(0, self.out_features, _BLOCK_OUTPUTS):
            outputs = slice(start, start + _BLOCK_OUTPUTS)
            bias = None if self.bias is None else self.bias[outputs].float()
            y[:, outputs] = functional.linear(wide, _widened(self._packed[outputs]), bias)
        return y


def _widened(block: Tensor) -> Tensor:
    """Copy `block` into a buffer that the thread's next call reuses, as new memory must be paged in."""
    if len(getattr(_own, "buffer", ())) < block.numel():
        with torch.inference_mode(False):  # or it could not be written outside that mode
            _own.buffer = torch.empty(block.numel(), dtype=torch.float32)
    buffer: Tensor = _own.buffer
    return buffer[: block.numel()].view(block.shape).copy_(block)
