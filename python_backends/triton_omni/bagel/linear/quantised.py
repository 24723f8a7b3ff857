"""Projections in 8 bits, with a scale for each output's weights and one for each token.

A few large features would use up a token's range. So weights and inputs first get the same Hadamard rotation,
which leaves their product alone and spreads such a feature over its block. Nothing needs calibrating.
"""

import math
import warnings
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.bagel.linear import Quantised, Rows, Unscaled
from triton_omni.bagel.linear.packed import PackedLinear

ROTATED_FEATURES = 64
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
SMALLEST_PEAK = 1e-30  # keeps a row of zeros from being divided by zero

_MOST_INT32_ROWS = 4096  # the int32 sums take twice the memory of a bfloat16 product
_LEAST_CUDA_ROWS = 32  # CUDA's int8 product refuses 16 rows or fewer


def _rotated_together(features: int) -> int:
    return math.gcd(features, ROTATED_FEATURES)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """The matrix is not normalised, so a fused kernel only adds and subtracts. The weights compensate."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device)


def _rotated(rows: Tensor) -> Tensor:
    size = _rotated_together(rows.shape[1])
    return (rows.float().reshape(-1, size) @ _hadamard(size, rows.device)).view(rows.shape)


def rotated_weight(weight: Tensor) -> Tensor:
    """Return a float32 weight whose product with rotated rows equals that of `weight` with plain rows."""
    return _rotated(weight).div_(_rotated_together(weight.shape[1]))


def _peaks(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(-1), -rows.amin(-1)).clamp(min=SMALLEST_PEAK)


def _rounded(rows: Tensor, eight_bits: torch.dtype) -> Tensor:
    return (rows if eight_bits.is_floating_point else rows.round_()).to(eight_bits)


def quantise(rows: Tensor, eight_bits: torch.dtype, separate_rows: bool = False) -> Quantised:
    # Sums of integers are exact in any order, so only the rotation must go row by row.
    by_row = separate_rows and rows.is_cpu
    rotated = torch.cat([_rotated(row) for row in rows.split(1)]) if by_row else _rotated(rows)
    scales = _peaks(rotated) / LARGEST[eight_bits]
    return Quantised(_rounded(rotated.div_(scales[:, None]), eight_bits), scales)


class _QuantisedLinear(PackedLinear):
    input_format: ClassVar[torch.dtype]
    _largest_weight: ClassVar[int]

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        return not weight.is_cuda or all(side % 16 == 0 for side in weight.shape)

    def _pack(self, weight: Tensor) -> None:
        rotated = rotated_weight(weight)
        self._scales, self._dtype = _peaks(rotated) / self._largest_weight, weight.dtype
        self._store(_rounded(rotated.div_(self._scales[:, None]), self.input_format))

    def product(self, rows: Rows, separate_rows: bool = False) -> Unscaled:
        if isinstance(rows, Tensor):
            rows = quantise(rows, self.input_format, separate_rows)
        return Unscaled(self._multiply(rows.values), rows.scales, self._scales, self.bias, self._dtype)

    def _store(self, weight: Tensor) -> None:
        self._packed = weight.T


class Int8Linear(_QuantisedLinear):
    input_format = torch.int8
    _largest_weight = LARGEST[input_format]

    def most_rows(self, device: torch.device) -> int | None:
        return super().most_rows(device) or _MOST_INT32_ROWS

    def _multiply(self, x: Tensor) -> Tensor:
        if x.is_cuda and len(x) < _LEAST_CUDA_ROWS:
            return self._multiply(functional.pad(x, (0, 0, 0, _LEAST_CUDA_ROWS - len(x))))[: len(x)]
        return torch._int_mm(x, self._packed)


class Int7Linear(_QuantisedLinear):
    """Uses 7-bit weights. Without VNNI, x86 adds pairs of products in 16 bits, which 8 would saturate."""

    input_format = torch.int8
    _largest_weight = 63

    def _store(self, weight: Tensor) -> None:
        with warnings.catch_warnings():  # qint8 is deprecated; `tuning` will notice when it is gone
            warnings.simplefilter("ignore", UserWarning)
            rounded = torch.quantize_per_tensor(weight.float(), 1.0, 0, torch.qint8)
        self._packed = torch.ops.quantized.linear_prepack(rounded, None)

    def _multiply(self, x: Tensor) -> Tensor:
        multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
        y: Tensor = multiply(x.float(), 1.0, 128, self._packed)
        return y


class Fp8Linear(_QuantisedLinear):
    input_format = torch.float8_e4m3fn
    _largest_weight = LARGEST[input_format]

    def _store(self, weight: Tensor) -> None:
        self._packed, self._one = weight.T, torch.ones((), device=weight.device)

    def _multiply(self, x: Tensor) -> Tensor:
        return torch._scaled_mm(x, self._packed, self._one, self._one, out_dtype=self._dtype)
