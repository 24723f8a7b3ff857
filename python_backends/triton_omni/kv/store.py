"""What a store does, and the shared-memory store: one private file for each blob.

The coordinator opens a slot for every blob and releases it when the request ends. A stage can only fill a
slot that is open, so a copy that outlives its request has nowhere to write and leaves nothing behind.
"""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from triton_omni.errors import StageFailed
from triton_omni.kv.checksum import check_bytes, check_size, describe
from triton_omni.kv.ticket import Blob

FULL_ADVICE = "/dev/shm is full; free or enlarge it (docker run --shm-size), or lower --kv-store-bytes"
ALREADY_FILLED = "the KV store's slot is already filled"

_READERS, _PIECE_BYTES = 4, 1 << 22


class Store(Protocol):
    """Threads may share one. Every failure is a `StageFailed`, and every call is bounded in time."""

    def open_slot(self) -> str: ...

    def release(self, key: str) -> None:
        """Drop the slot and its entry. It neither fails nor waits."""

    def require_room(self, size: int) -> None:
        """Fail unless this host's /dev/shm, through which Triton passes an answer, has `size` bytes free."""

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob:
        """Fill an open slot, once. `label` is not stored, but the checksum covers it."""

    def get(self, blob: Blob, label: bytes = b"") -> NDArray[np.uint8]:
        """Return a private copy, so that the bytes that were checked are the bytes that are used."""

    def close(self) -> None: ...


class SharedMemoryStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open_slot(self) -> str:
        self.open_slot_as(key := secrets.token_hex(16))
        return key

    def open_slot_as(self, key: str) -> None:
        with _named_errors("slot"):
            self._path(key).touch(0o600, exist_ok=False)

    def release(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def require_room(self, size: int) -> None:
        if shutil.disk_usage(self._folder).free < size:
            raise StageFailed(FULL_ADVICE)

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob:
        # write() reports a full /dev/shm as an error, where a mapping would die of SIGBUS.
        with _named_errors("slot"), self._path(key).open("r+b") as file:
            if os.fstat(file.fileno()).st_size:
                raise StageFailed(ALREADY_FILLED)
            with ThreadPoolExecutor(1, "kv-hash") as beside:
                blob = beside.submit(describe, key, parts, label)
                for part in parts:
                    file.write(part)
        return blob.result()

    def get(self, blob: Blob, label: bytes = b"") -> NDArray[np.uint8]:
        with _named_errors("entry"), self._path(blob.key).open("rb") as file:
            check_size(blob, os.fstat(file.fileno()).st_size)
            data = np.empty(blob.size, np.uint8)

            def read(start: int) -> memoryview:
                piece = data[start : start + _PIECE_BYTES].data
                return piece[: os.preadv(file.fileno(), [piece], start)]

            # One core cannot copy as fast as memory gives. The pieces are hashed in order, as they land.
            with ThreadPoolExecutor(_READERS, "kv-read") as readers:
                check_bytes(blob, readers.map(read, range(0, blob.size, _PIECE_BYTES)), label)
        return data

    def close(self) -> None:
        """The files go with the run folder."""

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
