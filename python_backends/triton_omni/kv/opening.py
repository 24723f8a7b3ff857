"""Opens the store that the settings ask for."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from triton_omni.api.errors import SetupError
from triton_omni.jobs.ticket import Blob
from triton_omni.kv.mooncake.store import MooncakeStore
from triton_omni.kv.racing import RacingStore
from triton_omni.kv.store import SharedMemoryStore, Store
from triton_omni.runtime.metrics import Metrics
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.settings import Settings

_UPLOAD_COPIES = 4  # in Triton's region, while it is checked, as it is kept, and in the store


def open_store(settings: Settings, folder: Path, metrics: Metrics, budget: int | None = None) -> Store:
    """`folder` is this host's run folder. With a `budget`, the store is the owner, which opens the keys."""
    near = SharedMemoryStore(folder)
    if "mooncake" not in settings.kv_store:
        return near
    store: Store = MooncakeStore(settings, folder, budget and budget + (settings.max_adapter_bytes or 0))
    if "shm" in settings.kv_store:
        store = RacingStore(near, store, metrics, spans_hosts=settings.spans_hosts)
    return store if budget else WithPrivateKeys(store, folder)


def store_budget(settings: Settings, folder: RunFolder) -> int:
    """Return the store's size. Only `shm` is limited by /dev/shm, as Mooncake uses the owner's memory."""
    if settings.kv_store_bytes and "shm" not in settings.kv_store:
        return int(settings.kv_store_bytes)
    return folder.store_bytes(settings.kv_store_bytes)


def require_room_for_uploads(settings: Settings, folder: RunFolder) -> None:
    """Uploads take no lease, so without this they could fill the room that a request has been promised."""
    needed = _UPLOAD_COPIES * (settings.max_adapter_bytes or 0)
    left = folder.free_bytes() - (store_budget(settings, folder) if "shm" in settings.kv_store else 0)
    if needed > left:
        raise SetupError(
            f"max_adapter_bytes needs {needed} bytes of /dev/shm, but the KV store leaves {left}; lower it "
            "or --kv-store-bytes, or enlarge /dev/shm (docker run --shm-size)"
        )


class WithPrivateKeys(SharedMemoryStore):
    """Adds keys that stay on this host, and sends all other keys to `common`.

    A stage needs such keys for its self-check, which runs before a coordinator has lent Mooncake any memory.
    """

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
