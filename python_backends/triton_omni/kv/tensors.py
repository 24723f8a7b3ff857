"""Spans as tensors, in and out of a store. Every engine and stage goes through here."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec
import torch
from torch import Tensor

from triton_omni.bagel.config import TransformerConfig
from triton_omni.kv.copies import Download, in_pieces, upload_aside
from triton_omni.kv.store import Store
from triton_omni.kv.ticket import Prefix, Ticket, check_prefix, layout_after
from triton_omni.metrics import Metric, Metrics

_HOST = torch.device("cpu")
_READERS = 4


class SpanStore:
    """Tensors have the shape `TransformerConfig.kv_shape`."""

    def __init__(
        self,
        store: Store,
        config: TransformerConfig,
        dtype: torch.dtype,
        fingerprint: str,
        metrics: Metrics,
    ) -> None:
        self.blobs = store
        self.model = f"{fingerprint}/{str(dtype).removeprefix('torch.')}"
        self._config, self._dtype, self._metrics = config, dtype, metrics
        for counter in (
            Metric.KV_TRANSFERS_TOTAL,
            Metric.KV_TRANSFER_BYTES_TOTAL,
            Metric.KV_TRANSFER_FAILURES_TOTAL,
        ):
            for direction in "load", "save":
                metrics.record(counter, 0, direction=direction)

    def publish(self, key: str, prefix: Prefix, kv: Tensor, positions: int) -> Ticket:
        """Store the KV of a span that was computed after `prefix` and takes up `positions`."""
        layout = layout_after(prefix, self.model, kv.shape[3], positions)
        with self._counted("save", kv.nbytes):
            pieces = [Download(piece) for piece in in_pieces(kv)]
            parts = [piece.wait().contiguous().view(torch.uint8).flatten().numpy().data for piece in pieces]
            return Ticket(self.blobs.put(key, *parts, label=msgspec.msgpack.encode(layout)), layout)

    def load(
        self, prefix: Prefix, device: torch.device = _HOST, loaded: dict[Ticket, Tensor] | None = None
    ) -> list[Tensor]:
        """The checked KV of each span. Prefixes that share `loaded` read a span only once."""
        check_prefix(prefix, self.model)
        loaded = {} if loaded is None else loaded
        absent = [ticket for ticket in prefix if ticket not in loaded]
        # Each span has one checksum, so one core. Uploads stay on this thread, which has the stream.
        with ThreadPoolExecutor(_READERS, "kv-read") as readers:
            for ticket, kv in zip(absent, readers.map(self._read, absent), strict=True):
                loaded[ticket] = upload_aside(kv, device)
        return [loaded[ticket] for ticket in prefix]

    def _read(self, ticket: Ticket) -> Tensor:
        with self._counted("load", ticket.blob.size):
            data = self.blobs.get(ticket.blob, label=msgspec.msgpack.encode(ticket.layout))
        kv = torch.from_numpy(data).view(self._dtype).view(self._config.kv_shape(ticket.layout.tokens))
        return kv[:, :, :, : ticket.tokens]

    @contextmanager
    def _counted(self, direction: str, size: int) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._metrics.record(Metric.KV_TRANSFER_FAILURES_TOTAL, direction=direction)
            raise
        self._metrics.record(Metric.KV_TRANSFERS_TOTAL, direction=direction)
        self._metrics.record(Metric.KV_TRANSFER_BYTES_TOTAL, size, direction=direction)
