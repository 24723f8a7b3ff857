"""Gives a job its adapter. An uploaded one is read from the store when a job first names it."""

import threading
from weakref import WeakValueDictionary

from triton_omni.api.errors import Reason, StageFailed, quote
from triton_omni.bagel.files.uploads import UploadedAdapter
from triton_omni.bagel.linear.low_rank import Adapter, ScaledAdapter
from triton_omni.bagel.loading.lora import load_adapter
from triton_omni.bagel.model.models import ImageModel
from triton_omni.jobs.messages import Lora, Upload
from triton_omni.kv.store import Store
from triton_omni.settings import Settings

_KEPT_NAMES = 8  # a stage does not hear of an unload, so this bounds what is left of unloaded adapters


class AdapterCache:
    """An upload stays on the device while a job has it, or while it is the last that its name stood for."""

    def __init__(self, model: ImageModel, store: Store, settings: Settings) -> None:
        self._model, self._store, self._settings = model, store, settings
        self._fetching = threading.Lock()  # so that jobs which need the same upload read it once
        self._lock = threading.Lock()  # guards the next two
        self._alive: WeakValueDictionary[str, Adapter] = WeakValueDictionary()  # by digest
        self._kept: dict[str, Adapter] = {}  # by name, least recently used first

    def get(self, lora: Lora | None) -> ScaledAdapter | None:
        """This may wait for the store, so the thread that computes must not call it."""
        if lora is None:
            return None
        if adapter := self._model.image_expert.adapters.get(lora.digest):
            return ScaledAdapter(adapter, lora.scale)
        if (upload := lora.upload) is None:
            raise StageFailed(f"it has no adapter {quote(lora.digest)}; did the file change at start?")
        if not (adapter := self._find(lora.digest, upload.name)):
            with self._fetching:
                adapter = self._find(lora.digest, upload.name) or self._fetch(lora.digest, upload)
        return ScaledAdapter(adapter, lora.scale)

    def _find(self, digest: str, name: str) -> Adapter | None:
        with self._lock:
            if adapter := self._alive.get(digest):
                self._kept.pop(name, None)
                self._kept[name] = adapter
                if len(self._kept) > _KEPT_NAMES:
                    del self._kept[next(iter(self._kept))]
            return adapter

    def _fetch(self, digest: str, upload: Upload) -> Adapter:
        room = (self._settings.max_adapter_bytes or 0) - upload.size
        with self._lock:
            self._kept.pop(upload.name, None)
            while self._kept and sum(adapter.nbytes for adapter in self._alive.values()) > room:
                del self._kept[next(iter(self._kept))]
        try:
            data = self._store.get(upload.blob)
        except StageFailed as error:
            if error.reason is Reason.KV_LOST:
                raise StageFailed(f"the store lost the adapter {upload.name}", Reason.ADAPTER_LOST) from None
            raise
        adapter = load_adapter(UploadedAdapter(data), self._model, self._settings)
        with self._lock:
            self._alive[digest] = adapter
        self._find(digest, upload.name)
        return adapter
