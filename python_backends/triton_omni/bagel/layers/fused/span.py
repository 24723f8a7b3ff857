"""A picture's attention on cuDNN, without a plan for every prompt length.

From Hopper on, cuDNN is much faster than FlashAttention-2, but it compiles a plan for each shape that it
meets. So it gets a round number of keys, and a kernel here adds the rest as it gathers the branches' results.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_omni.bagel.layers import kernels
from triton_omni.bagel.layers.attention import KeysAndValues, attend, attend_with_weights, gives_weights
from triton_omni.bagel.layers.fused.interpreter import INTERPRETED, narrow
from triton_omni.bagel.layers.fused.rows import power_of_two
from triton_omni.bagel.layers.fused.softmax import LEAST_SIDE, attend_tile

_ROUND_KEYS = 512
_FEWEST_KEYS = 2048  # that repay a plan
_TILES = {torch.bfloat16: (64, 32), torch.float32: (LEAST_SIDE, LEAST_SIDE)}  # queries and keys at a time


@triton.jit(do_not_specialize=["count", "first", "length", "slots"])
def _attend_rest(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    so_far: tl.tensor,
    log_weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Go on from key `first`. A row of the tile is one query head of one token, and all share a KV head."""
    index, kv_head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1).to(tl.int64)
    token, head, lane = index // GROUP, kv_head * GROUP + index % GROUP, tl.arange(0, COLUMNS)[None, :]
    at = (token * KV_HEADS * GROUP + head)[:, None] * SIZE + lane
    mask = (token < count)[:, None] & (lane < SIZE)
    own, summed = tl.load(queries + at, mask, 0), tl.load(so_far + at, mask, 0).to(tl.float32)
    best = tl.load(log_weights + head * count + token, token < count, 0)
    total = tl.full([ROWS], 1, tl.float32)
    for start in range(first, length, TOKENS):
        slot = start + tl.arange(0, TOKENS)
        key_at = (kv_head * slots + slot)[:, None] * SIZE + lane
        read = (slot < length)[:, None] & (lane < SIZE)
        tile = tl.load(keys + key_at, read, 0), tl.load(values + key_at, read, 0)
        best, total, summed = attend_tile(own, tile[0], tile[1], slot < length, best, total, summed, SIZE)
    tl.store(out + at, narrow(summed * (1 / total)[:, None], out.dtype.element_ty), mask)


def span_attention(queries: Tensor, contexts: Sequence[KeysAndValues]) -> Tensor:
    if not gives_weights(queries) or max(keys.shape[1] for keys, _ in contexts) < _FEWEST_KEYS:
        return kernels.span_attention(queries, contexts)
    count = len(contexts)
    out = queries.new_empty(queries.shape).flatten(1)
    for own, result, (keys, values) in zip(queries.chunk(count), out.chunk(count), contexts, strict=True):
        if keys.shape[1] < _FEWEST_KEYS:
            result.copy_(attend(own, keys, values))
        else:
            _attend_in_two(own.contiguous(), keys, values, result)
    return out


def _attend_in_two(queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    (count, heads, size), (kv_heads, length, _) = queries.shape, keys.shape
    first = length - length % _ROUND_KEYS
    so_far, log_weights = attend_with_weights(queries, keys[:, :first], values[:, :first])
    rows, tokens = _TILES[queries.dtype]
    group, rows = heads // kv_heads, 1024 if INTERPRETED else rows
    _attend_rest[(-(-count * group // rows), kv_heads)](
        *(queries, keys, values, so_far, log_weights, out, count, first, length, keys.stride(0) // size),
        *(kv_heads, group, size, tokens, rows, max(power_of_two(size), LEAST_SIDE)),
        num_warps=4,
        num_stages=2,
    )
