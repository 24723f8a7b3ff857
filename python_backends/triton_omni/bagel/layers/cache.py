"""Access to a KV cache: the slots that tokens write to, and the blocks that they read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from triton_omni.bagel.spec.config import BLOCK_TOKENS


class Attention(Protocol):
    """Stores the KV of some tokens, and computes their attention. Tensors are `[tokens, heads, size]`."""

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None: ...

    def flush(self, layer: int) -> None:
        """Make the KV that `write` or a fused kernel has stored visible to every group."""

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        """Return `[tokens, heads * size]`."""


class CachedAttention:
    """Writes token `n` to slot `written[n]` of `layers`, each of `[key or value, heads, slots, size]`.

    Fused kernels write there directly, without calling `write`.
    """

    def __init__(self, layers: Sequence[Tensor], written: Tensor) -> None:
        self.layers, self.written = layers, written.contiguous()

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.layers[layer][:, :, self.written] = torch.stack([keys, values]).transpose(1, 2)

    def flush(self, layer: int) -> None:
        pass


@dataclass(frozen=True)
class PageTable:
    """Row `n` sees the first `lengths[n]` slots of `blocks[n]`. Later blocks are not read."""

    blocks: Tensor
    lengths: Tensor

    @cached_property
    def padded(self) -> tuple[Tensor, Tensor]:
        """Each row's slots, padded to one length, and a mask of the real ones. All layers share them."""
        context = torch.arange(self.blocks.shape[1] * BLOCK_TOKENS, device=self.blocks.device)
        slots = self.blocks[:, context // BLOCK_TOKENS] * BLOCK_TOKENS + context % BLOCK_TOKENS
        own = context < self.lengths[:, None]
        # A mask cannot hide a NaN, so padding reads the row's first token and never unwritten or foreign KV.
        return torch.where(own, slots, slots[:, :1]).flatten(), own[:, None, None]


class PagedRows(CachedAttention):
    """Attends with one token for each row of `pages`, in one call of a `paged_attention` kernel."""

    def __init__(
        self,
        layers: Sequence[Tensor],
        written: Tensor,
        pages: PageTable,
        kernel: Callable[[Tensor, Tensor, PageTable], Tensor],
    ) -> None:
        super().__init__(layers, written)
        self._pages, self._kernel = pages, kernel

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        return self._kernel(queries, self.layers[layer], self._pages)
