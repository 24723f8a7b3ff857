"""A stage's own keys, as its self-check needs before any coordinator has lent Mooncake memory."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from triton_omni.jobs.ticket import Blob
from triton_omni.kv.store import SharedMemoryStore, Store


class WithPrivateKeys(SharedMemoryStore):
    """Keys that are opened here stay on this host. All other keys go to `common`."""

    def __init__(self, common: Store, folder: Path) -> None:
        super().__init__(folder)
        self._common = common
        self._keys: set[str] = set()

    def open_key(self) -> str:
        self._keys.add(key := super().open_key())
        return key

    def release(self, key: str) -> None:
        super().release(key)
        self._keys.discard(key)

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob:
        return (super().put if key in self._keys else self._common.put)(key, *parts, label=label)

    def get(self, blob: Blob, label: bytes = b"") -> NDArray[np.uint8]:
        return (super().get if blob.key in self._keys else self._common.get)(blob, label)

    def close(self) -> None:
        self._common.close()
