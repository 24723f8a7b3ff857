"""From settings to a store."""

import shutil
from pathlib import Path

from triton_omni.kv.mooncake.store import MooncakeStore
from triton_omni.kv.private_slots import WithPrivateSlots
from triton_omni.kv.racing import RacingStore
from triton_omni.kv.store import SharedMemoryStore, Store
from triton_omni.metrics import Metrics
from triton_omni.settings import Settings


def open_store(settings: Settings, folder: Path, metrics: Metrics, *, owner: bool) -> Store:
    """`folder` is this host's run folder. The `owner` is the coordinator, whose slots every stage can use."""
    near = SharedMemoryStore(folder)
    if "mooncake" not in settings.kv_store:
        return near
    budget = int(settings.kv_store_bytes or shutil.disk_usage(folder).free // 2) if owner else None
    store: Store = MooncakeStore(settings, folder, budget)
    if "shm" in settings.kv_store:
        store = RacingStore(near, store, metrics, spans_hosts=settings.spans_hosts)
    return store if owner else WithPrivateSlots(store, near)
