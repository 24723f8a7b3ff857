"""The spans that the DiT stage has computed, kept on its device for the jobs that follow them."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from triton_omni.kv.tensors import SpanStore
from triton_omni.runtime.ticket import Blob, Layout, Prefix, Ticket


class ResidentSpans:
    """A bounded cache in front of the store. Threads may share it.

    A key is all that the store would check, so an altered ticket misses, and the store refuses it.
    """

    def __init__(self, store: SpanStore, device: torch.device, budget_tokens: int) -> None:
        self.blobs = store.blobs
        self._store, self._device, self._budget = store, device, budget_tokens
        self._lock = threading.Lock()  # over the next two, and never held during a copy
        self._spans: OrderedDict[tuple[Blob, Layout], Tensor] = OrderedDict()  # least recently used first
        self._tokens = 0

    def publish(self, key: str, prefix: Prefix, kv: Tensor) -> Ticket:
        """Store an image span and keep `kv` itself, which must be no view and must never change."""
        ticket = self._store.publish(key, prefix, kv, positions=1)
        if ticket.tokens <= self._budget:
            with self._lock:
                self._spans[ticket.blob, ticket.layout] = kv
                self._tokens += ticket.tokens
                while self._tokens > self._budget:
                    (_, evicted), _ = self._spans.popitem(last=False)
                    self._tokens -= evicted.tokens
        return ticket

    def load(self, prefixes: Sequence[Prefix]) -> list[list[Tensor]]:
        """The KV of each prefix's spans. One that is not resident is read from the store, once."""
        loaded: dict[Ticket, Tensor] = {}
        with self._lock:
            for ticket in (ticket for prefix in prefixes for ticket in prefix):
                if (key := (ticket.blob, ticket.layout)) in self._spans:
                    self._spans.move_to_end(key)
                    loaded[ticket] = self._spans[key][:, :, :, : ticket.tokens]
        return [self._store.load(prefix, self._device, loaded) for prefix in prefixes]
