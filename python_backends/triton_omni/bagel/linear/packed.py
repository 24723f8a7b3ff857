"""Projections whose weight is stored once, in the layout that a CPU kernel reads."""

import threading

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.bagel.linear import Linear

_HALF_OUTPUTS = 8192
_BLOCK_OUTPUTS = 512
_MOST_ROWS = 2048  # bounds the activations; beyond it the widening is too small a part to matter

_own = threading.local()  # in one process, both stages multiply by the text expert at once


class PackedLinear(Linear):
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
        raise NotImplementedError


class PlainLinear(PackedLinear):
    """PyTorch's own `linear`, as one candidate among the others."""

    def _pack(self, weight: Tensor) -> None:
        self._packed = weight

    def _multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._packed, self.bias)


class OneDnnLinear(PackedLinear):
    def _pack(self, weight: Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 256)

    def _multiply(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._packed, self.bias, "none", [], "")
        return y


class HalfLinear(PackedLinear):
    """bfloat16 for a CPU without instructions for it, where float32 multiplies several times as fast.

    FBGEMM keeps the weight in float16, so the model keeps its size, and widens it in registers.
    """

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        """float16 has more digits but less range. In this one no weight moves by 2⁻¹⁶ of the largest."""
        return 2**-8 <= max(abs(float(end)) for end in weight.detach().aminmax()) <= 2**15

    def _pack(self, weight: Tensor) -> None:
        bias = None if self.bias is None else self.bias.detach().float()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)

    def _multiply(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16(x.float(), self._packed)
        return y.to(x.dtype)


class BlockedHalfLinear(HalfLinear):
    """On all of gate and up at once, FBGEMM multiplies many rows at half its speed. Few prefer one call."""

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


class WidenedLinear(PlainLinear):
    """Multiplies with PyTorch's BLAS, which is MKL on x86."""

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
    """Valid until the thread's next call. Fresh memory would have to be paged in every time."""
    if len(getattr(_own, "buffer", ())) < block.numel():
        with torch.inference_mode(False):  # or it could not be written outside that mode
            _own.buffer = torch.empty(block.numel(), dtype=torch.float32)
    buffer: Tensor = _own.buffer
    return buffer[: block.numel()].view(block.shape).copy_(block)
