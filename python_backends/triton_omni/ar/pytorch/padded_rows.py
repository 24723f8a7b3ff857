"""Decoding rows in a few fixed shapes, with one attention for all of them, as a CUDA graph needs.

Whatever differs between two steps of one shape is worked out on the device, from a table of integers.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.ar.pytorch.blocks import BLOCK_TOKENS, blocks_for
from triton_omni.ar.pytorch.messages import Piece
from triton_omni.ar.pytorch.pool import KvPool

_SHORTEST_CONTEXT = 256
_GATHERED_SLOTS = 1 << 18  # in one batch, a layer at a time: 0.5 GB for BAGEL-7B


def split(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Rows are padded to their batch's longest, so a batch ends before it would gather too much."""
    batches: list[list[Piece]] = []
    for piece in sorted(pieces, key=lambda piece: -piece.first_slot):
        if batches and _power_of_two(len(batches[-1]) + 1) * _context(batches[-1][0]) <= _GATHERED_SLOTS:
            batches[-1].append(piece)
        else:
            batches.append([piece])
    return batches


def block_table(pieces: Sequence[Piece]) -> Tensor:
    """Each piece's blocks as far as its token, filled up to the context of the longest."""
    table = np.zeros((len(pieces), max(map(_context, pieces)) // BLOCK_TOKENS), np.int64)
    for row, piece in zip(table, pieces, strict=True):
        used = blocks_for(piece.first_slot + 1)
        row[:used] = piece.blocks[:used]
    return torch.from_numpy(table)


def padded(pieces: Sequence[Piece]) -> list[Piece]:
    """Spare rows repeat the last, so all that they write is its KV once more."""
    return [*pieces, *[pieces[-1]] * (_power_of_two(len(pieces)) - len(pieces))]


def _context(piece: Piece) -> int:
    return max(_power_of_two(piece.first_slot + 1), _SHORTEST_CONTEXT)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class PaddedRows:
    """Attention for one token of each job: at `slots` in its `blocks`, which is `written` in the pool."""

    def __init__(self, pool: KvPool, blocks: Tensor, slots: Tensor, written: Tensor) -> None:
        self._pool, self._written = pool, written
        context = torch.arange(blocks.shape[1] * BLOCK_TOKENS, device=blocks.device)
        seen = blocks[:, context // BLOCK_TOKENS] * BLOCK_TOKENS + context % BLOCK_TOKENS
        beyond = context > slots[:, None]
        # A mask cannot hide a NaN, so padding reads the row's own token and never unwritten or foreign KV.
        self._seen = torch.where(beyond, written[:, None], seen).flatten()
        self._mask = pool.kv.new_zeros(beyond.shape).masked_fill_(beyond, -torch.inf)[:, None, None]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._pool.write(layer, self._written, keys, values)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        keys, values = self._pool.layer(layer, self._seen).unflatten(2, (len(queries), -1)).transpose(1, 2)
        stacked = queries.unflatten(1, (self._pool.config.kv_heads, -1))
        return functional.scaled_dot_product_attention(stacked, keys, values, self._mask).flatten(1)
