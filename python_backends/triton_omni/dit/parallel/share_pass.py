"""One rank's part of a `SpanPass`. Every rank holds the whole context, and computes both markers.

All shares have the same length, so those of the last ranks may be partly or wholly padding. A padding row
attends like any other, but its keys and values are never written to the context.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_omni.bagel.layers.cache import CachedAttention
from triton_omni.bagel.layers.kernels import Kernels
from triton_omni.bagel.linear.low_rank import ScaledAdapter
from triton_omni.bagel.model.models import ImageModel
from triton_omni.bagel.model.transformer import Expert
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.dit.parallel.collectives import Collectives
from triton_omni.dit.span_pass import BranchKv, PatchAttention, SpanPass


def share_length(patches: int, ranks: int) -> int:
    return -(-patches // ranks)


def exchanged_bytes(config: BagelConfig, patches: int, contexts: int, ranks: int, value_bytes: int) -> int:
    """Return the bytes that all ranks receive in one denoising step: embeddings, KV and velocities."""
    sizes = config.transformer
    gathered = sizes.kv_bytes(contexts, value_bytes) + contexts * config.latent_size * value_bytes
    return (ranks - 1) * share_length(patches, ranks) * (sizes.width * value_bytes + ranks * gathered)


class _ShareAttention(PatchAttention):
    """Writes this rank's KV to a buffer, and gathers all ranks' buffers into the contexts."""

    def __init__(self, contexts: Sequence[BranchKv], kernels: Kernels, collectives: Collectives) -> None:
        super().__init__(contexts, kernels)
        self._contexts, self._patches, self._collectives = len(contexts), contexts[0].patches, collectives
        cache, rows = contexts[0].cache, len(contexts) * share_length(self._patches, collectives.size)
        self._buffer = cache.new_empty(*cache.shape[1:3], rows, cache.shape[4])
        # All layers share this tensor, as each queued collective would otherwise keep its own alive.
        self._gathered = cache.new_empty(collectives.size, *self._buffer.shape)
        self._whole = CachedAttention(self.layers, self.written)
        self.layers, self.written = [self._buffer] * len(cache), torch.arange(rows, device=cache.device)

    def flush(self, layer: int) -> None:
        shares = self._collectives.all_gather(self._buffer, self._gathered).unflatten(3, (self._contexts, -1))
        kv = _joined(shares, self._patches).flatten(2, 3)
        self._whole.layers[layer][:, :, self._whole.written] = kv


def _joined(shares: Tensor, patches: int) -> Tensor:
    """From `[ranks, ..., share, size]` to `[..., patches, size]`."""
    return shares.movedim(0, -3).flatten(-3, -2)[..., :patches, :]


class SharePass(SpanPass):
    def __init__(
        self, model: ImageModel, contexts: Sequence[BranchKv], collectives: Collectives, *, kv_only: bool
    ) -> None:
        self._collectives = collectives
        super().__init__(model, contexts, kv_only=kv_only)

    def _patch_attention(self, kernels: Kernels) -> _ShareAttention:
        return _ShareAttention(self.contexts, kernels, self._collectives)

    def run(self, expert: Expert, patches: Tensor | None, lora: ScaledAdapter | None = None) -> Tensor | None:
        """Only the leader has the `patches`. Every rank gets the whole result."""
        markers, count, ranks = self._model.markers, self.contexts[0].patches, self._collectives.size
        own, shares = markers.new_empty(1, share_length(count, ranks), markers.shape[1]), []
        if patches is not None:
            padded = torch.nn.functional.pad(patches, (0, 0, 0, ranks * own.shape[1] - count))
            shares = list(padded.contiguous().chunk(ranks, 1))
        velocities = super().run(expert, self._collectives.scatter(own, shares), lora)
        return None if velocities is None else _joined(self._collectives.all_gather(velocities), count)
