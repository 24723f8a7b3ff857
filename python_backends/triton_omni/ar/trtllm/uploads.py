"""Takes prefixes to the device on their jobs' threads, so that the library's steps do not wait for them."""

import threading
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from triton_omni.device.copies import upload_aside


class Uploader:
    """It is thread-safe. Its copies hold at most `tokens` in all, and each counts until it is freed."""

    def __init__(self, device: torch.device, tokens: int) -> None:
        self._device, self._tokens = device, tokens
        self._copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._lock = threading.Lock()  # held during a copy, as all of them share one stream anyway

    def ahead(self, span: Tensor) -> Tensor:
        """Upload a span if there is room. Otherwise the executor's thread later copies it layer by layer."""
        with self._lock:
            if sum(kv.shape[3] for kv in (span, *self._copies.values())) > self._tokens:
                return span
            try:
                copy = upload_aside(span, self._device)
            except torch.OutOfMemoryError:
                return span
            self._copies[id(copy)] = copy
            return copy
