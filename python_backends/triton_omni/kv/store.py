"""The interface of a store, and the shared-memory store, which keeps one private file for each blob.

The coordinator opens a key for every blob and releases it when the request ends. A stage can only fill a
key that is open, so a copy that outlives its request has nowhere to write and leaves nothing behind.
"""

import errno
import hashlib
import os
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from triton_omni.api.errors import Reason, StageFailed
from triton_omni.jobs.ticket import Blob

Direction = Literal["load", "save"]

ALREADY_FILLED = "the KV store's key is already filled"

# The event is set once nobody needs the calling thread's copy, so that a store can stop retrying it.
ABANDONED: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)

_READERS, _CHUNK_BYTES = 4, 1 << 22


def is_abandoned() -> bool:
    return (abandoned := ABANDONED.get()) is not None and abandoned.is_set()


def store_full() -> StageFailed:
    advice = "free or enlarge it (docker run --shm-size), or lower --kv-store-bytes"
    return StageFailed(f"/dev/shm is full; {advice}", Reason.STORE_FULL)


class Store(Protocol):
    """A store is thread-safe. Every failure is a `StageFailed`, and every call has a time limit."""

    def open_key(self) -> str: ...

    def release(self, key: str) -> None:
        """Drop the key and its entry. It neither fails nor waits."""

    def require_room(self, size: int) -> None:
        """Fail unless this host's /dev/shm, through which Triton passes an answer, has `size` bytes free."""

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob:
        """Fill an open key, once. `label` is not stored, but the checksum covers it."""

    def get(self, blob: Blob, label: bytes = b"") -> NDArray[np.uint8]:
        """Return a private copy, so that the bytes that were checked are the bytes that are used."""

    def close(self) -> None: ...


class SharedMemoryStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open_key(self) -> str:
        self.open_key_as(key := secrets.token_hex(16))
        return key

    def open_key_as(self, key: str) -> None:
        with _named_errors("key"):
            self._path(key).touch(0o600, exist_ok=False)

    def release(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def require_room(self, size: int) -> None:
        if shutil.disk_usage(self._folder).free < size:
            raise store_full()

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob:
        # write() reports a full /dev/shm as an error, where a mapping would die of SIGBUS.
        with _named_errors("key"), self._path(key).open("r+b") as file:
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
                chunk = data[start : start + _CHUNK_BYTES].data
                return chunk[: os.preadv(file.fileno(), [chunk], start)]

            # One core cannot saturate the memory, so several read. The chunks are hashed in order.
            with ThreadPoolExecutor(_READERS, "kv-read") as readers:
                check_bytes(blob, readers.map(read, range(0, blob.size, _CHUNK_BYTES)), label)
        return data

    def filled_bytes(self, key: str) -> int:
        """Return the size of a key's entry, which is 0 if the key is open but not filled."""
        with _named_errors("key"):
            return self._path(key).stat().st_size

    def close(self) -> None:
        """Do nothing, as the files are deleted with the run folder."""

    def _path(self, key: str) -> Path:
        # The key is hashed, so that it cannot act as a path, and a listing of the folder reveals no key.
        return self._folder / hashlib.sha256(key.encode()).hexdigest()


@contextmanager
def _named_errors(what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise StageFailed(f"missing KV: the store has no such {what}", Reason.KV_LOST) from None
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise store_full() from None
        raise StageFailed(f"the KV store failed: {error.strerror}", Reason.STORE_DOWN) from None


def describe(key: str, parts: Iterable[bytes | memoryview], label: bytes) -> Blob:
    """Return the blob for `parts`, with their size and a checksum that also covers `label`."""
    digest, size = xxhash.xxh3_128(label), 0
    for part in parts:
        digest.update(part)
        size += memoryview(part).nbytes
    return Blob(key, size, digest.hexdigest())


def check_size(blob: Blob, size: int) -> None:
    if size != blob.size:
        raise StageFailed(
            f"short KV: the store's entry has {size} bytes, its ticket {blob.size}", Reason.KV_LOST
        )


def check_bytes(blob: Blob, parts: Iterable[memoryview], label: bytes) -> None:
    if describe(blob.key, parts, label) != blob:
        raise StageFailed(
            "corrupt KV: the store's entry does not match its ticket's checksum", Reason.KV_LOST
        )
