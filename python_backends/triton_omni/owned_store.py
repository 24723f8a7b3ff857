"""The KV store as its owner, the coordinator, opens it."""

from triton_omni.kv.opening import open_store
from triton_omni.kv.store import Store
from triton_omni.metrics import Metrics
from triton_omni.run_folder import RunFolder
from triton_omni.settings import Settings


def store_budget(settings: Settings, folder: RunFolder) -> int:
    """Mooncake's entries lie in the owner's own memory, so only `shm` is held to the room in /dev/shm."""
    if settings.kv_store_bytes and "shm" not in settings.kv_store:
        return int(settings.kv_store_bytes)
    return folder.store_bytes(settings.kv_store_bytes)


def open_owned_store(settings: Settings, folder: RunFolder, metrics: Metrics) -> tuple[Store, int]:
    """Return the store and its budget in bytes."""
    budget = store_budget(settings, folder)
    sized = settings.model_copy(update={"kv_store_bytes": budget})
    return open_store(sized, folder.path, metrics, owner=True), budget
