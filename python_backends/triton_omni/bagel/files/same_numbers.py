"""Whether two stored tensors hold the same numbers. Without torch, which the launcher does not import."""

import math

import numpy as np
from numpy.typing import NDArray

from triton_omni.bagel.files.weight_files import StoredTensor

# The most that a cast to each type changes a number: relatively, and near zero.
_ROUNDING = {
    "F32": (2**-7, 1e-7),  # it may have been through either of the next two
    "BF16": (2**-7, 1e-7),
    "F16": (2**-7, 1e-7),
    "F8_E4M3": (2**-3, 2**-9),
    "F8_E5M2": (2**-2, 2**-16),
}
_NUMBERS_AT_ONCE = 1 << 18


def differ_only_by_a_cast(first: StoredTensor, second: StoredTensor) -> bool:
    if first.shape != second.shape or not {first.dtype, second.dtype} <= _ROUNDING.keys():
        return False
    relative, absolute = map(max, _ROUNDING[first.dtype], _ROUNDING[second.dtype])
    for start in range(0, math.prod(first.shape), _NUMBERS_AT_ONCE):
        ours, theirs = _numbers(first, start), _numbers(second, start)
        if not (np.array_equal(ours, theirs) or np.allclose(ours, theirs, relative, absolute)):
            return False
    return True


def _numbers(tensor: StoredTensor, start: int) -> NDArray[np.float32]:
    total = math.prod(tensor.shape)
    size, count = len(tensor.offsets) // total, min(_NUMBERS_AT_ONCE, total - start)
    with tensor.stamp.held_by(tensor.file):
        bits = np.fromfile(tensor.file, f"<u{size}", count, offset=tensor.offsets.start + start * size)
    match tensor.dtype:
        case "BF16":  # the upper half of a float32
            return (bits.astype(np.uint32) << 16).view(np.float32)
        case "F8_E5M2":  # the upper half of a float16
            bits = bits.astype(np.uint16) << 8
        case "F8_E4M3":  # a float16 with one exponent bit fewer, so its bias is smaller by 8
            bits = bits.astype(np.uint16)
            halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16)
            return np.asarray(np.ldexp(halves, 8), np.float32)
    return bits.view(f"<f{bits.itemsize}").astype(np.float32)
