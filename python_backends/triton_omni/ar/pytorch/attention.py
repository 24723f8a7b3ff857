"""Attention over the KV pool. Each job sees only its own slots."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.ar.pytorch.messages import ScheduledChunk
from triton_omni.ar.pytorch.pool import KvPool
from triton_omni.bagel.layers.attention import Causal, attend
from triton_omni.bagel.layers.cache import CachedAttention


class Chunk(CachedAttention):
    """Causal attention for one prefill chunk."""

    def __init__(self, pool: KvPool, chunk: ScheduledChunk, written: Tensor) -> None:
        super().__init__(pool.layers, written)
        self._pool, self._causal = pool, Causal()
        self._seen = pool.rows(chunk.blocks, range(chunk.first_slot + chunk.tokens))

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        return self._causal(queries, *self._pool.layer(layer, self._seen))


class SeparateRows(CachedAttention):
    """Attends with one token for each job, in a call of its own, so other jobs cannot change its result."""

    def __init__(self, pool: KvPool, chunks: Sequence[ScheduledChunk], written: Tensor) -> None:
        super().__init__(pool.layers, written)
        self._pool = pool
        self._seen = [pool.rows(chunk.blocks, range(chunk.first_slot + 1)) for chunk in chunks]

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        # Heads that share keys become extra queries. That is done once, as this loop is Python's main cost.
        stacked = queries.unflatten(1, (self._pool.config.kv_heads, -1)).split(1)
        attended = []
        for own, seen in zip(stacked, self._seen, strict=True):
            keys, values = self._pool.layer(layer, seen).chunk(2)
            attended.append(functional.scaled_dot_product_attention(own, keys, values))
        return torch.cat(attended).flatten(1)


class PaddedSeparateRows(SeparateRows):
    """`SeparateRows` for a GPU without the paged kernel. The padding rows at the end get zeros."""

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        # `attend` picks the kernel, as PyTorch might pick cuDNN, which compiles for each new length.
        pairs = zip(queries.split(1), self._seen, strict=False)
        attended = torch.cat([attend(own, *self._pool.layer(layer, seen)) for own, seen in pairs])
        return functional.pad(attended, (0, 0, 0, len(queries) - len(attended)))
