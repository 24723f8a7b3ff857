"""Projections in 8 bits, with a scale for each output's weights and one for each token.

A few large features would use up a token's range. So weights and inputs first get the same Hadamard rotation,
which leaves their product alone and spreads such a feature over its block. Nothing needs calibrating.
"""

import math
import warnings
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.bagel.packed import PackedLinear

_ROTATED_FEATURES = 64
_MOST_ROWS = 2048  # at a time, as a product passes through int32 and float32
_LEAST_CUDA_ROWS = 32  # its 8-bit products refuse 16 rows or fewer


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(size)).to(device)


def _rotated(x: Tensor) -> Tensor:
    size = math.gcd(x.shape[-1], _ROTATED_FEATURES)
    return (x.float().reshape(-1, size) @ _hadamard(size, x.device)).view(-1, x.shape[-1])


def _fitted(rows: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Stretch each row to `largest`, in place. Also return the scales that undo that."""
    scales = (
        torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp(min=1e-30) / largest
    )
    return rows.div_(scales), scales


class _QuantisedLinear(PackedLinear):
    _largest_weight = _largest_input = 127

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        return not weight.is_cuda or all(side % 16 == 0 for side in weight.shape)

    def _pack(self, weight: Tensor) -> None:
        fitted, scales = _fitted(_rotated(weight), self._largest_weight)
        self._scales = scales.flatten()
        self._store(fitted)

    def _multiply(self, x: Tensor) -> Tensor:
        parts = x.reshape(-1, x.shape[-1]).split(_MOST_ROWS)
        products = [self._multiply_rotated(_rotated(rows)).to(x.dtype) for rows in parts]
        return (torch.cat(products) if len(products) > 1 else products[0]).view(*x.shape[:-1], -1)

    def _multiply_separately(self, x: Tensor) -> Tensor:
        """Sums of integers are exact in any order, so only the rotation must go row by row."""
        return self._multiply_rotated(torch.cat([_rotated(row) for row in x])).to(x.dtype)

    def _multiply_rotated(self, rows: Tensor) -> Tensor:
        fitted, scales = _fitted(rows, self._largest_input)
        if fitted.is_cuda:
            fitted = functional.pad(fitted, (0, 0, 0, -len(rows) % _LEAST_CUDA_ROWS))
        y = self._product(fitted)[: len(rows)].mul_(scales).mul_(self._scales)
        return y if self.bias is None else y.add_(self.bias)

    def _store(self, weight: Tensor) -> None:
        raise NotImplementedError

    def _product(self, rows: Tensor) -> Tensor:
        """Round the rows to the format, and multiply them with the stored weight, into float32."""
        raise NotImplementedError


class Int8Linear(_QuantisedLinear):
    def _store(self, weight: Tensor) -> None:
        self._packed = weight.round_().to(torch.int8).T

    def _product(self, rows: Tensor) -> Tensor:
        return torch._int_mm(rows.round_().to(torch.int8), self._packed).float()


class Int7Linear(_QuantisedLinear):
    """Without VNNI an x86 adds pairs of products in 16 bits, where weights of 8 would saturate."""

    _largest_weight = 63

    def _store(self, weight: Tensor) -> None:
        with warnings.catch_warnings():  # that the type is deprecated; `tuning` notices once it is gone
            warnings.simplefilter("ignore", UserWarning)
            rounded = torch.quantize_per_tensor(weight, 1.0, 0, torch.qint8)
        self._packed = torch.ops.quantized.linear_prepack(rounded, None)

    def _product(self, rows: Tensor) -> Tensor:
        multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
        y: Tensor = multiply(rows, 1.0, 128, self._packed)
        return y


class Fp8Linear(_QuantisedLinear):
    _largest_weight = _largest_input = 448

    def _store(self, weight: Tensor) -> None:
        self._packed, self._one = weight.to(torch.float8_e4m3fn).T, weight.new_ones(())

    def _product(self, rows: Tensor) -> Tensor:
        rounded = rows.to(torch.float8_e4m3fn)
        return torch._scaled_mm(rounded, self._packed, self._one, self._one, out_dtype=torch.float32)
