"""The paged KV cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triton_omni.bagel.spec.config import BLOCK_TOKENS, TransformerConfig, blocks_for
from triton_omni.device.copies import upload

RowIndex = slice | Tensor


class Swapped(NamedTuple):
    """A preempted job's state, in host memory."""

    kv: Tensor
    pending: int


def row_of(blocks: tuple[int, ...], slot: int) -> int:
    return blocks[slot // BLOCK_TOKENS] * BLOCK_TOKENS + slot % BLOCK_TOKENS


class KvPool:
    def __init__(
        self, config: TransformerConfig, blocks: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.config = config
        self.scratch_block = blocks  # an extra block, to which a batch's padding rows write
        slots = (blocks + 1) * BLOCK_TOKENS
        self.kv = torch.empty(config.kv_shape(slots), device=device, dtype=dtype)
        self.layers = self.kv.unbind()
        # A sampled token waits in the slot that it will fill, so it belongs to its job and not to a step.
        self.pending = torch.zeros(slots, device=device, dtype=torch.long)

    def rows(self, blocks: tuple[int, ...], slots: range) -> RowIndex:
        """Return the pool's rows for a job's `slots`. Adjacent rows come as a slice, which saves a copy."""
        used = blocks[slots.start // BLOCK_TOKENS : blocks_for(slots.stop)]
        skipped = slots.start % BLOCK_TOKENS
        if used == tuple(range(used[0], used[0] + len(used))):
            start = used[0] * BLOCK_TOKENS + skipped
            return slice(start, start + len(slots))
        rows = torch.tensor(used)[:, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)
        return upload(rows.flatten()[skipped : skipped + len(slots)], self.kv.device)

    def layer(self, layer: int, rows: RowIndex) -> Tensor:
        """Return one layer's KV at `rows`, as `[key or value, heads, rows, size]`."""
        kv = self.layers[layer]
        return kv[:, :, rows] if isinstance(rows, slice) else kv.index_select(2, rows)

    def read(self, blocks: tuple[int, ...], slots: range) -> Tensor:
        """Return a copy, as the slower of two racing stores may still read after the blocks are freed."""
        rows = self.rows(blocks, slots)
        return self.kv[:, :, :, rows].clone() if isinstance(rows, slice) else self.kv.index_select(3, rows)

    def install(self, blocks: tuple[int, ...], spans: Sequence[Tensor]) -> None:
        start = 0
        for span in spans:
            slots = range(start, start + span.shape[3])
            self.kv[:, :, :, self.rows(blocks, slots)] = span
            start = slots.stop

    def swap_out(self, blocks: tuple[int, ...], slots: int) -> Swapped:
        """Copy KV to the host, layer by layer to save device memory. This blocks, as `swap_in` does."""
        rows = self.rows(blocks, range(slots))
        kv = torch.empty(self.config.kv_shape(slots), dtype=self.kv.dtype, device="cpu")
        for layer, target in enumerate(kv):
            target.copy_(self.layer(layer, rows))
        return Swapped(kv, int(self.pending[row_of(blocks, slots)]))

    def swap_in(self, blocks: tuple[int, ...], swapped: Swapped) -> None:
        slots = swapped.kv.shape[3]
        rows = self.rows(blocks, range(slots))
        for target, layer in zip(self.layers, swapped.kv, strict=True):
            target[:, :, rows] = layer.to(self.kv.device)
        self.pending[row_of(blocks, slots)] = swapped.pending
