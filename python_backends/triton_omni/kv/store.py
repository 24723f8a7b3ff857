"""The shared-memory store: one private file for each blob.

The coordinator opens a slot for every blob and releases it when the request ends. A stage can only fill a
slot that is open, so a copy that outlives its request has nowhere to write and leaves nothing behind.
"""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from triton_omni.errors import StageFailed
from triton_omni.kv.ticket import Blob

FULL_ADVICE = "/dev/shm is full; free or enlarge it (docker run --shm-size), or lower --kv-store-bytes"


class Store(Protocol):
    def open_slot(self) -> str: ...

    def release(self, key: str) -> None: ...

    def require_room(self, size: int) -> None: ...

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob: ...

    def get(self, blob: Blob, label: bytes = b"") -> NDArray[np.uint8]: ...


class SharedMemoryStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open_slot(self) -> str:
        key = secrets.token_hex(16)
        with _named_errors("slot"):
            self._path(key).touch(0o600, exist_ok=False)
        return key

    def release(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def require_room(self, size: int) -> None:
        if shutil.disk_usage(self._folder).free < size:
            raise StageFailed(FULL_ADVICE)

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob:
        """Fill an open slot. `label` is not stored, but the checksum covers it."""
        digest = xxhash.xxh3_128(label)
        # write() reports a full /dev/shm as an error, where a mapping would die of SIGBUS.
        with _named_errors("slot"), self._path(key).open("r+b") as file:
            if os.fstat(file.fileno()).st_size:
                raise StageFailed("the KV store's slot is already filled")
            for part in parts:
                file.write(part)
                digest.update(part)
            size = file.tell()
        return Blob(key, size, digest.hexdigest())

    def get(self, blob: Blob, label: bytes = b"") -> NDArray[np.uint8]:
        """Return a private copy, so that the bytes that were checked are the bytes that are used."""
        with _named_errors("entry"), self._path(blob.key).open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) != blob.size:
                raise StageFailed(f"short KV: the store's entry has {size} bytes, its ticket {blob.size}")
            data = np.fromfile(file, np.uint8, size)
        digest = xxhash.xxh3_128(label)
        digest.update(data.data)
        if digest.hexdigest() != blob.checksum:
            raise StageFailed("corrupt KV: the store's entry does not match its ticket's checksum")
        return data

    def _path(self, key: str) -> Path:
        # Hashed, so that a key can never act as a path and a listing gives no key away.
        return self._folder / hashlib.sha256(key.encode()).hexdigest()


@contextmanager
def _named_errors(what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise StageFailed(f"missing KV: the store has no such {what}") from None
    except OSError as error:
        full = error.errno == errno.ENOSPC
        raise StageFailed(FULL_ADVICE if full else f"the KV store failed: {error.strerror}") from None
