"""Saves and loads spans as tensors. Every engine and stage reaches the store through this module."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec
import torch
from torch import Tensor

from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.device.copies import Download, in_chunks, upload_aside
from triton_omni.jobs.ticket import Blob, Layout, Prefix, Ticket, check_prefix, layout_after
from triton_omni.kv.store import ABANDONED, Direction, Store, is_abandoned
from triton_omni.runtime.metrics import Metric, Metrics
from triton_omni.settings import Settings

HOST = torch.device("cpu")
_READERS = 4
_COUNTERS = Metric.KV_TRANSFERS_TOTAL, Metric.KV_TRANSFER_BYTES_TOTAL, Metric.KV_TRANSFER_FAILURES_TOTAL


class SpanStore:
    """Tensors have the shape `TransformerConfig.kv_shape`."""

    def __init__(self, store: Store, checkpoint: Checkpoint, settings: Settings, metrics: Metrics) -> None:
        self.blobs, self._config, self._metrics = store, checkpoint.config.transformer, metrics
        self.model = "{weights}/{dtype}".format_map(checkpoint.identity(settings))
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        for counter in _COUNTERS:
            for direction in "load", "save":
                metrics.record(counter, 0, direction=direction)

    def publish(self, key: str, prefix: Prefix, kv: Tensor, positions: int) -> Ticket:
        """Store the KV of a span that was computed after `prefix` and takes up `positions`."""
        layout = layout_after(prefix, self.model, kv.shape[3], positions)
        return Ticket(self._save(key, layout, kv), layout)

    def load(
        self, prefix: Prefix, device: torch.device = HOST, loaded: dict[Ticket, Tensor] | None = None
    ) -> list[Tensor]:
        """Return the checked KV of each span. Calls that share `loaded` read a span only once."""
        check_prefix(prefix, self.model)
        loaded = {} if loaded is None else loaded
        absent = [ticket for ticket in prefix if ticket not in loaded]
        # A checksum uses one core, so spans are read in parallel. Uploads need this thread's stream.
        with ThreadPoolExecutor(_READERS, "kv-read", ABANDONED.set, (ABANDONED.get(),)) as readers:
            for ticket, kv in zip(absent, readers.map(self._read, absent), strict=True):
                loaded[ticket] = upload_aside(kv, device)
        return [loaded[ticket] for ticket in prefix]

    def evict(self) -> None:
        """Free the device's copies of spans that can be loaded again. Only a `DeviceTier` has any."""

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Keep the block's copies out of the counters, which are about requests."""
        metrics, self._metrics = self._metrics, Metrics()
        try:
            yield
        finally:
            self._metrics = metrics

    def _save(self, key: str, layout: Layout, kv: Tensor) -> Blob:
        with self._counted("save", kv.nbytes):
            chunks = [Download(chunk) for chunk in in_chunks(kv)]
            parts = [chunk.wait().contiguous().view(torch.uint8).flatten().numpy().data for chunk in chunks]
            return self.blobs.put(key, *parts, label=msgspec.msgpack.encode(layout))

    def _read(self, ticket: Ticket) -> Tensor:
        with self._counted("load", ticket.blob.size):
            data = self.blobs.get(ticket.blob, label=msgspec.msgpack.encode(ticket.layout))
        kv = torch.from_numpy(data).view(self._dtype).view(self._config.kv_shape(ticket.layout.tokens))
        return kv[:, :, :, : ticket.tokens]

    @contextmanager
    def _counted(self, direction: Direction, size: int) -> Iterator[None]:
        with self._counting_failures(direction):
            yield
        self._metrics.record(Metric.KV_TRANSFERS_TOTAL, direction=direction)
        self._metrics.record(Metric.KV_TRANSFER_BYTES_TOTAL, size, direction=direction)

    @contextmanager
    def _counting_failures(self, direction: Direction) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not is_abandoned():  # even a healthy store fails an abandoned copy
                self._metrics.record(Metric.KV_TRANSFER_FAILURES_TOTAL, direction=direction)
            raise
