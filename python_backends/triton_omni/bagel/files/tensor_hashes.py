"""A hash of every byte of each tensor. Those of a large file are remembered until it changes."""

import logging
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import xxhash

from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.weight_files import Stamp, StoredTensor, read_chunks
from triton_omni.runtime.files import cache_folder, write_atomically

_log = logging.getLogger(__name__)

_REMEMBERED_FROM_BYTES = 64 << 20  # a smaller file is hashed in hundredths of a second
_THREADS = 8
_COARSEST_CLOCK_S = 2  # of any file system


class _Memo(msgspec.Struct):
    inode: int  # a read-only image may give all of its files the same times
    stamp: Stamp
    hashes: dict[str, str]


def hash_tensors(tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    hashes: dict[str, str] = {}
    for file, stamp in {tensor.file: tensor.stamp for tensor in tensors.values()}.items():
        own = {name: tensor for name, tensor in tensors.items() if tensor.file == file}
        hashes |= _hash(own) if stamp.size < _REMEMBERED_FROM_BYTES else _recall_or_hash(file, stamp, own)
    return hashes


def _recall_or_hash(file: Path, stamp: Stamp, tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    with stamp.held_by(file):
        inode = file.stat().st_ino
    known = _recall(file, inode, stamp)
    if unknown := {name: tensor for name, tensor in tensors.items() if name not in known}:
        _log.info("hashing %s, which is done once", file)
        # A second write within one tick of the file system's clock would leave the stamp as it is.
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
