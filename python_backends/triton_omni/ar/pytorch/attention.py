"""Attention over the pool, one job at a time. Each job sees its own slots alone."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.ar.pytorch.messages import Piece
from triton_omni.ar.pytorch.pool import KvPool
from triton_omni.bagel.kernels import attend, causal_mask


class _Chunk:
    def __init__(self, pool: KvPool, piece: Piece) -> None:
        self._pool, self._context = pool, piece.first_slot + piece.tokens
        self._written = pool.rows(piece.blocks, range(piece.first_slot, self._context))
        self._seen = pool.rows(piece.blocks, range(self._context))

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._pool.write(layer, self._written, keys, values)


class MaskedChunk(_Chunk):
    """Causal attention for a prefill chunk, under a mask that all layers share."""

    def __init__(self, pool: KvPool, piece: Piece) -> None:
        super().__init__(pool, piece)
        group = pool.config.heads // pool.config.kv_heads
        self._mask = causal_mask(piece.tokens, self._context, group, pool.kv)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        keys, values = self._pool.layer(layer, self._seen)
        return attend(queries, keys, values, self._mask)


class FusedChunk(_Chunk):
    """The same for a GPU, whose kernels are told of the mask's shape and never read one."""

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        from torch.nn.attention.bias import causal_lower_right  # takes a second, which a CPU is spared

        # Heads that share keys become a batch over views of them, as not every kernel takes groups.
        batch = queries.unflatten(1, (self._pool.config.kv_heads, -1)).permute(2, 1, 0, 3)
        keys, values = (half.expand(len(batch), -1, -1, -1) for half in self._pool.layer(layer, self._seen))
        mask = causal_lower_right(len(queries), self._context)
        attended = functional.scaled_dot_product_attention(batch, keys, values, mask)
        return attended.permute(2, 1, 0, 3).flatten(1)


class SeparateRows:
    """One token for each job. Each attends in a shape of its own, so its bits owe nothing to the others."""

    def __init__(self, pool: KvPool, pieces: Sequence[Piece], written: Tensor) -> None:
        self._pool, self._written = pool, written
        self._seen = [pool.rows(piece.blocks, range(piece.first_slot + 1)) for piece in pieces]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._pool.write(layer, self._written, keys, values)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        # Heads that share keys become extra queries. That is done once, as this loop is Python's main cost.
        stacked = queries.unflatten(1, (self._pool.config.kv_heads, -1)).split(1)
        attended = []
        for own, seen in zip(stacked, self._seen, strict=True):
            keys, values = self._pool.layer(layer, seen).chunk(2)
            attended.append(functional.scaled_dot_product_attention(own, keys, values))
        return torch.cat(attended).flatten(1)
