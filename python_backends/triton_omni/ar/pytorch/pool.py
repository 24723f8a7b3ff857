"""The paged KV cache, and attention over it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_omni.ar.pytorch.blocks import BLOCK_TOKENS, blocks_for
from triton_omni.ar.pytorch.messages import Piece
from triton_omni.bagel.config import TransformerConfig
from triton_omni.bagel.kernels import attend, causal_mask

Rows = slice | Tensor


class KvPool:
    def __init__(
        self, config: TransformerConfig, blocks: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.config = config
        self.kv = torch.empty(config.kv_shape(blocks * BLOCK_TOKENS), device=device, dtype=dtype)
        # A sampled token waits in the slot that it will fill, so it belongs to its job and not to a step.
        self.pending = torch.zeros(blocks * BLOCK_TOKENS, device=device, dtype=torch.long)

    def rows(self, blocks: tuple[int, ...], slots: range) -> Rows:
        """Where a job's `slots` lie: a slice if they are adjacent, which spares a copy."""
        used = blocks[slots.start // BLOCK_TOKENS : blocks_for(slots.stop)]
        skipped = slots.start % BLOCK_TOKENS
        if used == tuple(range(used[0], used[0] + len(used))):
            start = used[0] * BLOCK_TOKENS + skipped
            return slice(start, start + len(slots))
        rows = torch.tensor(used)[:, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)
        return rows.flatten()[skipped : skipped + len(slots)].to(self.kv.device)

    def read(self, blocks: tuple[int, ...], slots: range) -> Tensor:
        return self.kv[:, :, :, self.rows(blocks, slots)]

    def install(self, blocks: tuple[int, ...], spans: Sequence[Tensor]) -> None:
        start = 0
        for span in spans:
            slots = range(start, start + span.shape[3])
            self.kv[:, :, :, self.rows(blocks, slots)] = span.to(self.kv.device)
            start = slots.stop


class PagedAttention:
    """Causal attention for pieces whose tokens follow one another. Each sees its own job alone."""

    def __init__(self, pool: KvPool, pieces: Sequence[Piece]) -> None:
        self._kv = pool.kv
        self._counts = [piece.tokens for piece in pieces]
        self._written: list[Rows] = []
        self._seen: list[Rows] = []
        self._masks: list[Tensor | None] = []
        group = pool.config.heads // pool.config.kv_heads
        for piece in pieces:
            end = piece.first_slot + piece.tokens
            self._written.append(pool.rows(piece.blocks, range(piece.first_slot, end)))
            self._seen.append(pool.rows(piece.blocks, range(end)))
            self._masks.append(causal_mask(piece.tokens, end, group, pool.kv) if piece.tokens > 1 else None)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        new = torch.stack([keys, values]).transpose(1, 2)
        for rows, part in zip(self._written, new.split(self._counts, 2), strict=True):
            self._kv[layer][:, :, rows] = part

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        attended = []
        for part, rows, mask in zip(queries.split(self._counts), self._seen, self._masks, strict=True):
            kv = self._kv[layer]
            keys, values = kv[:, :, rows] if isinstance(rows, slice) else kv.index_select(2, rows)
            attended.append(attend(part, keys, values, mask))
        return torch.cat(attended)
