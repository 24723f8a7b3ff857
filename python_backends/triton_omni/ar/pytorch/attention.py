"""Attention over the pool. Each job sees its own slots alone."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.ar.pytorch.messages import ScheduledChunk
from triton_omni.ar.pytorch.pool import KvPool
from triton_omni.bagel.layers.attention import Causal
from triton_omni.bagel.layers.cache import CachedAttention


class Chunks(CachedAttention):
    """Causal attention for prefill chunks whose tokens lie one after another."""

    def __init__(self, pool: KvPool, chunks: Sequence[ScheduledChunk], written: Tensor) -> None:
        super().__init__(pool.layers, written)
        self._pool, self._tokens = pool, [chunk.tokens for chunk in chunks]
        self._seen = [(pool.rows(p.blocks, range(p.first_slot + p.tokens)), Causal()) for p in chunks]

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        pairs = zip(queries.split(self._tokens), self._seen, strict=True)
        attended = [causal(own, *self._pool.layer(layer, rows)) for own, (rows, causal) in pairs]
        return torch.cat(attended) if len(attended) > 1 else attended[0]


class SeparateRows(CachedAttention):
    """One token for each job. Each attends in a shape of its own, so its bits owe nothing to the others."""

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
