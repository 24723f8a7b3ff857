"""Copies between spans and a KV pool that a library owns, with the key shift on the way."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_omni.bagel.config import TransformerConfig
from triton_omni.errors import SetupError, StageFailed
from triton_omni.kv.shift import shift_keys

BLOCK_TOKENS = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class ForeignPool:
    """`[blocks, layers, key or value, heads * tokens * head size]`. Copies go a layer at a time."""

    def __init__(self, tensor: Tensor, config: TransformerConfig) -> None:
        block = (config.kv_heads, BLOCK_TOKENS, config.head_size)
        expected = [config.layers, 2, block[0] * block[1] * block[2]]
        if list(tensor.shape[1:]) != expected:
            raise SetupError(f"its KV blocks have the shape {list(tensor.shape[1:])}, not {expected}")
        self.blocks, self.device, self.dtype = len(tensor), tensor.device, tensor.dtype
        self._kv, self._config = tensor.unflatten(-1, block), config

    @torch.inference_mode()
    def write(self, blocks: Sequence[int], spans: Sequence[Tensor], shift: int) -> None:
        """Put `spans` into a request's first slots."""
        block, offset = self._places(blocks, range(sum(span.shape[3] for span in spans)))
        self._synchronize()
        for layer in range(self._config.layers):
            keys, values = torch.cat([span[layer].to(self.device) for span in spans], 2)
            shifted = torch.stack([shift_keys(keys, shift, self._config), values])
            self._kv[block, layer, :, :, offset] = shifted.permute(2, 0, 1, 3)
        self._synchronize()

    @torch.inference_mode()
    def read(self, blocks: Sequence[int], slots: range, shift: int) -> Tensor:
        """A copy, on the CPU, of what was computed after a prefix that was written with `shift`."""
        block, offset = self._places(blocks, slots)
        span = torch.empty(self._config.kv_shape(len(slots)), dtype=self.dtype)
        self._synchronize()
        for layer in range(self._config.layers):
            keys, values = self._kv[block, layer, :, :, offset].permute(1, 2, 0, 3)
            span[layer] = torch.stack([shift_keys(keys, -shift, self._config), values])
        return span

    def _places(self, blocks: Sequence[int], slots: range) -> tuple[Tensor, Tensor]:
        used = list(blocks[: blocks_for(slots.stop)])
        # Checked here, as a wrong index on a GPU would end every request.
        if len(used) < blocks_for(slots.stop) or not all(0 <= block < self.blocks for block in used):
            raise StageFailed(f"short KV: the request's {len(blocks)} blocks do not hold {slots.stop} tokens")
        numbers = torch.arange(slots.start, slots.stop, device=self.device)
        return torch.tensor(used, device=self.device)[numbers // BLOCK_TOKENS], numbers % BLOCK_TOKENS

    def _synchronize(self) -> None:
        """The whole device, as the library's streams differ from version to version."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
