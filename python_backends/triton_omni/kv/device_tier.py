"""A cache of spans on a stage's device, in front of the store. Tickets work the same for both.

If another process may read a span, it is written through to the host before it gets its ticket. Otherwise it
is written back only once the device tier fills up, and most spans are released before that.
"""

import logging
import secrets
import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from triton_omni.api.errors import Reason, StageFailed
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.device.copies import DeviceEvent, side_stream
from triton_omni.jobs.ticket import Blob, Layout, Prefix, Ticket
from triton_omni.kv.store import ALREADY_FILLED, SharedMemoryStore, Store
from triton_omni.kv.tensors import HOST, SpanStore
from triton_omni.runtime.metrics import Metrics
from triton_omni.runtime.threads import spawn_copy
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

# A span that has not left the device has no checksum. Its ticket has this prefix and a random number instead.
_ON_DEVICE = "device-"


@dataclass(eq=False)
class _Span:
    blob: Blob  # the blob in the span's ticket
    layout: Layout
    on_host: Blob | None  # its checksummed copy, once there is one

    def has_ticket(self, ticket: Ticket) -> bool:
        return (self.blob, self.layout) == (ticket.blob, ticket.layout)


class DeviceTier(SpanStore):
    """It is thread-safe. It keeps a published tensor itself, which must not be a view and must not change."""

    def __init__(
        self,
        store: Store,
        checkpoint: Checkpoint,
        settings: Settings,
        metrics: Metrics,
        device: torch.device,
        budget_tokens: int,
        *,
        write_back: bool,
    ) -> None:
        """`write_back` needs the shared-memory store, which can tell at no cost whether a key is open."""
        super().__init__(store, checkpoint, settings, metrics)
        self._device, self._budget, self._write_back = device, budget_tokens, write_back
        # Write-back starts before the tier is full, so that a new span finds room without waiting.
        largest_span = max(checkpoint.config.latent_grid, checkpoint.config.vit.grid) ** 2 + 2
        self._most_unwritten = max(min(budget_tokens // 2, budget_tokens - largest_span), 0)
        self._lock = threading.Lock()  # guards the fields below, and is never held during a copy
        self._resident: OrderedDict[str, tuple[_Span, Tensor]] = OrderedDict()  # least recently used first
        self._evicted: OrderedDict[str, _Span] = OrderedDict()  # evicted spans whose tickets have no checksum
        self._tokens = self._unwritten_tokens = 0
        self._writing = False

    def load(
        self, prefix: Prefix, device: torch.device = HOST, loaded: dict[Ticket, Tensor] | None = None
    ) -> list[Tensor]:
        loaded = {} if loaded is None else loaded
        for ticket in prefix:
            if ticket not in loaded and (kv := self._find(ticket)) is not None:
                if kv.is_cuda:  # its memory could otherwise be reused before this stream has read it
                    kv.record_stream(torch.cuda.current_stream(kv.device))
                loaded[ticket] = kv[:, :, :, : ticket.tokens].to(device)
        absent = [ticket for ticket in prefix if ticket not in loaded]
        spans = super().load(prefix, device, loaded)
        for ticket in absent:  # a chat's next turn will read them again
            if self._write_back and device == self._device and not ticket.dropped:
                self._keep(self._as_on_host(ticket), loaded[ticket])
        return spans

    def _save(self, key: str, layout: Layout, kv: Tensor) -> Blob:
        if self._write_back:
            kv = kv.to(self._device)
            span = _Span(Blob(key, kv.nbytes, _ON_DEVICE + secrets.token_hex(16)), layout, None)
            with self._counting_failures("save"):
                DeviceEvent(self._device).wait()  # only KV that has been written gets a ticket
                if self._filled_bytes(key) or key in self._resident:
                    raise StageFailed(ALREADY_FILLED)
            kept = self._keep(span, kv)
            self._start_writing_back()
            if kept:
                return span.blob
        blob = super()._save(key, layout, kv)
        self._keep(_Span(blob, layout, blob), kv)
        return blob

    def _find(self, ticket: Ticket) -> Tensor | None:
        """Return a span's KV if it is on the device. An altered ticket misses, and `_read` refuses it."""
        with self._lock:
            span, kv = self._resident.get(ticket.blob.key, (None, None))
            if span is None or not span.has_ticket(ticket):
                return None
            self._resident.move_to_end(ticket.blob.key)
        if self._write_back:
            with self._counting_failures("load"):
                self._filled_bytes(ticket.blob.key)
        return kv

    def _read(self, ticket: Ticket) -> Tensor:
        return super()._read(replace(ticket, blob=self._as_on_host(ticket).on_host))

    def _as_on_host(self, ticket: Ticket) -> _Span:
        if not ticket.blob.checksum.startswith(_ON_DEVICE):
            return _Span(ticket.blob, ticket.layout, ticket.blob)
        with self._lock, self._counting_failures("load"):
            span = self._evicted.get(ticket.blob.key)
            if span is None or not span.has_ticket(ticket):
                raise StageFailed("missing KV: the device has no span for this ticket", Reason.KV_LOST)
        return span

    def _filled_bytes(self, key: str) -> int:
        """Return the size of the key's entry in the store. Raise if the key has been released."""
        assert isinstance(self.blobs, SharedMemoryStore)
        return self.blobs.filled_bytes(key)

    def _is_open(self, key: str) -> bool:
        try:
            self._filled_bytes(key)
        except StageFailed as error:
            return error.reason is not Reason.KV_LOST
        return True

    # Eviction

    def evict(self) -> None:
        with self._lock:
            for span in [each for each, _ in self._resident.values() if each.on_host]:
                self._evict(span)

    def _keep(self, span: _Span, kv: Tensor) -> bool:
        """Keep a span on the device, and return whether it fit. Only spans with a host copy are evicted."""
        tokens = span.layout.tokens
        with self._lock:
            if span.blob.key in self._resident or self._unwritten_tokens + tokens > self._budget:
                return False
            while self._tokens + tokens > self._budget:
                self._evict(next(each for each, _ in self._resident.values() if each.on_host))
            self._resident[span.blob.key] = span, kv
            self._tokens += tokens
            self._unwritten_tokens += 0 if span.on_host else tokens
        return True

    def _evict(self, span: _Span) -> None:
        self._remove(span)
        if span.on_host != span.blob:
            self._remember(span)

    def _remove(self, span: _Span) -> None:
        del self._resident[span.blob.key]
        self._tokens -= span.layout.tokens
        self._unwritten_tokens -= 0 if span.on_host else span.layout.tokens

    def _remember(self, span: _Span) -> None:
        """Record an evicted span. Releases are not announced here, so each call also checks two old keys."""
        self._evicted[span.blob.key] = span
        for _ in range(min(len(self._evicted), 2)):
            key, oldest = self._evicted.popitem(last=False)
            if self._is_open(key):
                self._evicted[key] = oldest

    # Writing back

    def _start_writing_back(self) -> None:
        with self._lock:
            if self._writing or self._unwritten_tokens <= self._most_unwritten:
                return
            with suppress(RuntimeError):  # the host has no thread to spare, so the next span tries again
                spawn_copy("kv-write-back", self._write_back_oldest)
                self._writing = True

    def _write_back_oldest(self) -> None:
        staying: set[_Span] = set()
        while oldest := self._next_to_write(staying):
            span, kv = oldest
            blob = self._try_to_write(span, kv)
            with self._lock:
                if blob:
                    span.on_host = blob
                    self._unwritten_tokens -= span.layout.tokens
                elif self._is_open(span.blob.key):
                    staying.add(span)
                else:
                    self._remove(span)

    def _next_to_write(self, staying: set[_Span]) -> tuple[_Span, Tensor] | None:
        with self._lock:
            unwritten = ((s, kv) for s, kv in self._resident.values() if not s.on_host and s not in staying)
            oldest = next(unwritten, None) if self._unwritten_tokens > self._most_unwritten else None
            self._writing = oldest is not None
            return oldest

    def _try_to_write(self, span: _Span, kv: Tensor) -> Blob | None:
        """Copy a span to the store. If that fails, return None, and the span stays on the device."""
        try:
            if self._filled_bytes(span.blob.key):  # an earlier copy failed halfway
                return None
            with side_stream(self._device):
                return super()._save(span.blob.key, span.layout, kv)
        except Exception as error:
            if self._is_open(span.blob.key):
                _log.warning("a span stays on %s, as it could not be written back: %s", self._device, error)
            return None
