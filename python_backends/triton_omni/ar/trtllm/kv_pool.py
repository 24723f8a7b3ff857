"""Copies between spans and TensorRT-LLM's KV pool, where a key's rotary position is always its cache slot.

An image fills many slots and takes one position. Attention sees only differences of positions, so moving
every key of a prefix on by `slots - positions` lets such an engine continue it. New keys are moved back.
"""

import threading
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from triton_omni.api.errors import Reason, SetupError, StageFailed
from triton_omni.ar.trtllm.limits import TOKENS_PER_BLOCK
from triton_omni.bagel.spec.config import TransformerConfig, blocks_for
from triton_omni.device.copies import upload, upload_aside
from triton_omni.jobs.ticket import Prefix, next_position, slot_count


class TrtllmKvPool:
    """The pool is `[blocks, layers, key or value, heads * tokens * head size]`. Copies go layer by layer.

    They are queued on the executor's current stream, which the library orders with its forward passes. That
    also keeps them behind a pass that is still in flight for a block's last owner.
    """

    def __init__(self, tensor: Tensor, config: TransformerConfig) -> None:
        block = (config.kv_heads, TOKENS_PER_BLOCK, config.head_size)
        expected = [config.layers, 2, block[0] * block[1] * block[2]]
        if list(tensor.shape[1:]) != expected:
            raise SetupError(f"its KV blocks have the shape {list(tensor.shape[1:])}, not {expected}")
        self.blocks, self.device, self.dtype = len(tensor), tensor.device, tensor.dtype
        self._kv, self._config = tensor.unflatten(-1, block), config

    @torch.inference_mode()
    def write(self, blocks: Sequence[int], spans: Sequence[Tensor], shift: int) -> None:
        """Put `spans` into a request's first slots. For spans on the device, the host does not wait."""
        block, offset = self._places(blocks, range(sum(span.shape[3] for span in spans)))
        for span in spans:
            if span.is_cuda:  # or the next upload could reuse its memory before this stream has read it
                span.record_stream(torch.cuda.current_stream(self.device))
        for layer in range(self._config.layers):
            keys, values = torch.cat([span[layer].to(self.device) for span in spans], 2)
            shifted = torch.stack([shift_keys(keys, shift, self._config), values])
            self._kv[block, layer, :, :, offset] = shifted.permute(2, 0, 1, 3)

    @torch.inference_mode()
    def read(self, blocks: Sequence[int], slots: range, shift: int) -> Tensor:
        """Copy to the CPU the KV that was computed after a prefix, and undo that prefix's `shift`."""
        block, offset = self._places(blocks, slots)
        span = torch.empty(self._config.kv_shape(len(slots)), dtype=self.dtype)
        for layer in range(self._config.layers):
            keys, values = self._kv[block, layer, :, :, offset].permute(1, 2, 0, 3)
            span[layer] = torch.stack([shift_keys(keys, -shift, self._config), values])
        return span

    def _places(self, blocks: Sequence[int], slots: range) -> tuple[Tensor, Tensor]:
        needed = blocks_for(slots.stop, TOKENS_PER_BLOCK)
        used = list(blocks[:needed])
        # The blocks are checked here, as a wrong index on a GPU would fail every request.
        if len(used) < needed or not all(0 <= block < self.blocks for block in used):
            raise StageFailed(
                f"short KV: the request's {len(blocks)} blocks do not hold {slots.stop} tokens",
                Reason.KV_LOST,
            )
        numbers = torch.arange(slots.start, slots.stop, device=self.device)
        block_ids = upload(torch.tensor(used), self.device)
        return block_ids[numbers // TOKENS_PER_BLOCK], numbers % TOKENS_PER_BLOCK


def key_shift(prefix: Prefix) -> int:
    return slot_count(prefix) - next_position(prefix)


def shift_keys(keys: Tensor, shift: int, config: TransformerConfig) -> Tensor:
    """Move rotated keys, `[..., head size]`, `shift` positions on. The result is rounded only once."""
    if shift == 0:
        return keys
    exponents = torch.arange(0, config.head_size, 2) / config.head_size
    angles = shift * (1.0 / config.rope_theta**exponents).double()  # thousands of radians need the digits
    cos, sin = upload(torch.stack([angles.cos(), angles.sin()]).float(), keys.device)
    low, high = keys.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(keys.dtype)


class Uploader:
    """Uploads prefixes on their jobs' threads, so that the library's steps do not wait for them.

    It is thread-safe. Its copies hold at most `tokens` in all, and each counts until it is freed.
    """

    def __init__(self, device: torch.device, tokens: int) -> None:
        self._device, self._tokens = device, tokens
        self._copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._lock = threading.Lock()  # held during a copy, as all of them share one stream anyway

    def ahead(self, span: Tensor) -> Tensor:
        """Upload a span if there is room. Otherwise the executor's thread later copies it layer by layer."""
        with self._lock:
            if sum(kv.shape[3] for kv in (span, *self._copies.values())) > self._tokens:
                return span
            try:
                copy = upload_aside(span, self._device)
            except torch.OutOfMemoryError:
                return span
            self._copies[id(copy)] = copy
            return copy
