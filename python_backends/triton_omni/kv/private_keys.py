"""A stage's own slots, as its self-check needs before any coordinator has lent Mooncake memory."""

import numpy as np
from numpy.typing import NDArray

from triton_omni.kv.store import SharedMemoryStore, Store
from triton_omni.kv.ticket import Blob


class WithPrivateSlots:
    """Slots that are opened here stay on this host. All other keys go to `common`."""

    def __init__(self, common: Store, private: SharedMemoryStore) -> None:
        self._common, self._private = common, private
        self._keys: set[str] = set()

    def open_slot(self) -> str:
        self._keys.add(key := self._private.open_slot())
        return key

    def release(self, key: str) -> None:
        self._private.release(key)
        self._keys.discard(key)

    def require_room(self, size: int) -> None:
        self._private.require_room(size)

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob:
        return self._store_of(key).put(key, *parts, label=label)

    def get(self, blob: Blob, label: bytes = b"") -> NDArray[np.uint8]:
        return self._store_of(blob.key).get(blob, label)

    def close(self) -> None:
        self._common.close()

    def _store_of(self, key: str) -> Store:
        return self._private if key in self._keys else self._common
