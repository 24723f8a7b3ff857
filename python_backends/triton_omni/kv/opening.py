"""From settings to a store."""

from pathlib import Path

from triton_omni.kv.mooncake.store import MooncakeStore
from triton_omni.kv.private_keys import WithPrivateKeys
from triton_omni.kv.racing import RacingStore
from triton_omni.kv.store import SharedMemoryStore, Store
from triton_omni.runtime.metrics import Metrics
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.settings import Settings


def open_store(settings: Settings, folder: Path, metrics: Metrics, budget: int | None = None) -> Store:
    """`folder` is this host's run folder. With a `budget` it is the owner, whose keys every stage can use."""
    near = SharedMemoryStore(folder)
    if "mooncake" not in settings.kv_store:
        return near
    store: Store = MooncakeStore(settings, folder, budget)
    if "shm" in settings.kv_store:
        store = RacingStore(near, store, metrics, spans_hosts=settings.spans_hosts)
    return store if budget else WithPrivateKeys(store, folder)


def store_budget(settings: Settings, folder: RunFolder) -> int:
    """Mooncake's entries lie in the owner's own memory, so only `shm` is held to the room in /dev/shm."""
    if settings.kv_store_bytes and "shm" not in settings.kv_store:
        return int(settings.kv_store_bytes)
    return folder.store_bytes(settings.kv_store_bytes)
