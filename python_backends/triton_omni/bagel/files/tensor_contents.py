"""Compares stored tensors, by a hash of every byte or by value, without importing torch.

The hashes of a large file are cached on disk until the file changes.
"""

import logging
import math
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.weight_files import Stamp, StoredTensor, read_chunks
from triton_omni.runtime.files import cache_folder, write_atomically

_log = logging.getLogger(__name__)

_REMEMBERED_FROM_BYTES = 64 << 20  # a smaller file is hashed in hundredths of a second
_THREADS = 8
_COARSEST_CLOCK_S = 2  # of any file system
# The most that a cast to each type changes a number: relatively, and near zero.
_ROUNDING = {
    "F32": (2**-7, 1e-7),  # it may have been cast to one of the next two and back
    "BF16": (2**-7, 1e-7),
    "F16": (2**-7, 1e-7),
    "F8_E4M3": (2**-3, 2**-9),
    "F8_E5M2": (2**-2, 2**-16),
}
# The bits that are all set in an infinity or a NaN, and in nothing else.
_NOT_FINITE = {
    "F32": ("<u4", 0x7F800000),
    "BF16": ("<u2", 0x7F80),
    "F16": ("<u2", 0x7C00),
    "F8_E4M3": ("u1", 0x7F),
    "F8_E5M2": ("u1", 0x7C),
}
_NUMBERS_AT_ONCE = 1 << 18
_CACHED_BYTES = 1 << 16  # malloc reuses a buffer of this size, and maps a larger one anew each time


class _Memo(msgspec.Struct):
    inode: int  # a read-only image may give all of its files the same times
    stamp: Stamp
    hashes: dict[str, str]


def hash_tensors(tensors: Mapping[str, StoredTensor], *, remember: bool = True) -> dict[str, str]:
    by_file: dict[Path, dict[str, str]] = {}
    for file, stamp in {tensor.file: tensor.stamp for tensor in tensors.values()}.items():
        own = {tensor.key: tensor for tensor in tensors.values() if tensor.file == file}
        by_file[file] = (
            _recall_or_hash(file, stamp, own)
            if remember and stamp.size >= _REMEMBERED_FROM_BYTES
            else _hash(own)
        )
    return {name: by_file[tensor.file][tensor.key] for name, tensor in tensors.items()}


def _recall_or_hash(file: Path, stamp: Stamp, tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    with stamp.held_by(file):
        inode = file.stat().st_ino
    known = _recall(file, inode, stamp)
    if unknown := {name: tensor for name, tensor in tensors.items() if name not in known}:
        _log.info("hashing %s, which is done once", file)
        # A write in the same tick of the file system's clock keeps the stamp, so wait for that tick to end.
        age_s = time.time() - stamp.changed_ns / 1e9
        time.sleep(min(max(_COARSEST_CLOCK_S - age_s, 0), _COARSEST_CLOCK_S))
        known |= _hash(unknown)
        _remember(file, _Memo(inode, stamp, known))
    return {name: known[name] for name in tensors}


def _hash(tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    def hash_one(tensor: StoredTensor) -> str:
        digest = xxhash.xxh3_128()
        for chunk in read_chunks(tensor):
            digest.update(chunk)
        return digest.hexdigest()

    names = sorted(tensors, key=lambda name: tensors[name].offsets.start)  # a disk reads best in order
    with ThreadPoolExecutor(_THREADS, "hash") as threads:
        return dict(zip(names, threads.map(hash_one, map(tensors.__getitem__, names)), strict=True))


def _memo_file(file: Path) -> Path:
    return cache_folder() / "tensor-hashes" / f"{xxhash.xxh3_64_hexdigest(os.fsencode(file.resolve()))}.json"


def _recall(file: Path, inode: int, stamp: Stamp) -> dict[str, str]:
    try:
        memo = msgspec.json.decode(_memo_file(file).read_bytes(), type=_Memo)
    except (OSError, ValueError):
        return {}
    return memo.hashes if (memo.inode, memo.stamp) == (inode, stamp) else {}


def _remember(file: Path, memo: _Memo) -> None:
    try:
        _memo_file(file).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_memo_file(file), msgspec.json.encode(memo))
    except (OSError, SetupError) as error:
        _log.warning("every start will hash %s again (%s); set XDG_CACHE_HOME", file, error)


def first_difference(
    copies: Mapping[str, StoredTensor], originals: Mapping[str, StoredTensor], *, remember: bool = True
) -> str | None:
    """Return a name under which the two differ by more than a cast."""
    if not all(each.is_here for each in (*copies.values(), *originals.values())):
        return None  # they are compared when the files are opened again, after the download
    ours, theirs = hash_tensors(copies, remember=remember), hash_tensors(originals)
    unequal = (name for name in sorted(copies) if ours[name] != theirs[name])
    return next((name for name in unequal if not _differ_only_by_a_cast(copies[name], originals[name])), None)


def read_number(tensor: StoredTensor) -> float:
    """Return the value of a tensor that holds one number. It is NaN for any other."""
    if math.prod(tensor.shape) != 1:
        return math.nan
    if tensor.dtype in _ROUNDING:
        return float(_numbers(tensor, 0)[0])
    if (kind := tensor.dtype[0].lower()) not in "fiu" or not tensor.dtype[1:].isdigit():
        return math.nan
    return float(np.frombuffer(b"".join(read_chunks(tensor)), f"<{kind}{len(tensor.offsets)}")[0])


def is_finite(tensor: StoredTensor) -> bool:
    """This tests the bits, which is several times as fast as widening them to numbers."""
    kind, mask = _NOT_FINITE[tensor.dtype]
    return all(
        (np.frombuffer(chunk, kind) & mask).max() < mask for chunk in read_chunks(tensor, _CACHED_BYTES)
    )


def _differ_only_by_a_cast(first: StoredTensor, second: StoredTensor) -> bool:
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
