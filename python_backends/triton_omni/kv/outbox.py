"""Passes a large output from the coordinator to the model that sends it, beside their shared poll."""

import threading
from collections import deque
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from triton_omni.api.errors import Reason, StageFailed
from triton_omni.jobs.ticket import Blob
from triton_omni.kv.store import SharedMemoryStore
from triton_omni.runtime.threads import spawn

_TICKS = 30


class Outbox:
    """Blobs in this host's run folder. Their reader takes them at once, unless it has died or given up."""

    def __init__(self, folder: Path, expiry_s: float = 30) -> None:
        self.folder, self._store, self._expiry_s = folder, SharedMemoryStore(folder), expiry_s
        self._keys: deque[tuple[int, str]] = deque()  # each with the tick at which it was opened
        self._tick = 0  # not the clock, which runs on while a container is paused
        self._closed = threading.Event()
        self._thread = spawn("outbox", self._expire)

    def put(self, data: NDArray[np.uint8]) -> Blob:
        self._keys.append((self._tick, key := self._store.open_key()))
        try:
            return self._store.put(key, data.data)
        except StageFailed:
            self._store.release(key)
            raise

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        for _, key in self._keys:
            self._store.release(key)

    def _expire(self) -> None:
        while not self._closed.wait(self._expiry_s / _TICKS):
            self._tick += 1
            while self._keys and self._tick - self._keys[0][0] > _TICKS:
                self._store.release(self._keys.popleft()[1])


def take(folder: Path, blob: Blob) -> NDArray[np.uint8]:
    """Read a blob of the outbox in `folder`, and remove it."""
    try:
        return SharedMemoryStore(folder).get(blob)
    except StageFailed as error:
        if error.reason is Reason.KV_LOST:
            raise StageFailed("the trajectory expired before it could be sent") from None
        raise
    finally:
        discard(folder, blob)


def discard(folder: Path, blob: Blob) -> None:
    SharedMemoryStore(folder).release(blob.key)
