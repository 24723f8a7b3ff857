"""Fused attention: for single tokens over a paged cache, and for an image span over whole contexts.

`paged_attention` cuts a row's context into splits, computes them in parallel and merges them. The cuts depend
only on the row's length, so other rows cannot change its result, and one grid serves every length.

`span_attention` uses cuDNN, which from Hopper on is much faster than FlashAttention-2, but compiles for each
new shape. So cuDNN gets a round number of keys, and a kernel here adds the remaining keys to its result.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_omni.bagel.layers import kernels
from triton_omni.bagel.layers.attention import KeysAndValues, attend, attend_with_weights, gives_weights
from triton_omni.bagel.layers.cache import PageTable
from triton_omni.bagel.layers.fused.interpreter import INTERPRETED, dot, narrow
from triton_omni.bagel.layers.fused.rows import power_of_two
from triton_omni.bagel.spec.config import BLOCK_TOKENS

LEAST_SIDE = 16  # the smallest dimension that `tl.dot` accepts
_BLOCK = tl.constexpr(BLOCK_TOKENS)
_SPLITS = 2 if INTERPRETED else 32  # enough for one row to fill a GPU
_TILE_BYTES = 1 << 14  # the size of one tile of keys
_ROUND_KEYS = 512
_FEWEST_KEYS = 2048  # with fewer keys, cuDNN's compilation costs more than it saves
_TILES = {torch.bfloat16: (64, 32), torch.float32: (LEAST_SIDE, LEAST_SIDE)}  # a tile's queries and keys


@triton.jit
def attend_tile(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    seen: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    summed: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """Add a tile of keys to an online softmax: each query's largest score, total weight and weighted sum."""
    scores = tl.where(seen[None, :], dot(queries, keys.T) * SIZE**-0.5, -float("inf"))
    new_best = tl.maximum(best, tl.max(scores, 1))
    weights, fading = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
    summed = summed * fading[:, None] + dot(narrow(weights, values.dtype), values)
    return new_best, total * fading + tl.sum(weights, 1), summed


@triton.jit
def _split_length(length: tl.tensor, SPLITS: tl.constexpr, TOKENS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(length, SPLITS * TOKENS) * TOKENS


@triton.jit(do_not_specialize=["blocks", "lengths", "blocks_stride", "slots"])
def _attend_split(
    queries: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    lengths: tl.tensor,
    parts: tl.tensor,
    log_weights: tl.tensor,
    blocks_stride: tl.tensor,
    slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Attend over one split with all query heads of one KV head. Store the result and its log-sum-exp."""
    split, kv_head, row = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    length = tl.load(lengths + row).to(tl.int32)
    share = _split_length(length, SPLITS, TOKENS)
    start, stop = split * share, tl.minimum((split + 1) * share, length)
    if start < stop:
        member, lane = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        head, mask = (row * KV_HEADS + kv_head) * GROUP + member, (member[:, None] < GROUP) & (lane < SIZE)
        own = tl.load(queries + head[:, None] * SIZE + lane, mask, 0)
        keys, values = cache + kv_head * slots * SIZE, cache + (KV_HEADS + kv_head) * slots * SIZE

        best, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        summed = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(start, stop, TOKENS):
            token = first + tl.arange(0, TOKENS)
            seen = token < stop
            block = tl.load(blocks + row * blocks_stride + token // _BLOCK, seen, 0)
            at, read = (block * _BLOCK + token % _BLOCK)[:, None] * SIZE + lane, seen[:, None] & (lane < SIZE)
            tile = tl.load(keys + at, read, 0), tl.load(values + at, read, 0)
            best, total, summed = attend_tile(own, tile[0], tile[1], seen, best, total, summed, SIZE)

        tl.store(parts + (head[:, None] * SPLITS + split) * SIZE + lane, summed / total[:, None], mask)
        tl.store(log_weights + head * SPLITS + split, best + tl.log(total), member < GROUP)


@triton.jit(do_not_specialize=["lengths"])
def _merge_splits(
    parts: tl.tensor,
    log_weights: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + head // HEADS).to(tl.int32)
    split, lane = tl.arange(0, SPLITS)[:, None], tl.arange(0, COLUMNS)[None, :]
    used = split * _split_length(length, SPLITS, TOKENS) < length
    logs = tl.load(log_weights + head * SPLITS + split, used, -float("inf"))
    results = tl.load(parts + (head * SPLITS + split) * SIZE + lane, used & (lane < SIZE), 0)
    weights = tl.exp(logs - tl.max(logs))
    merged = tl.sum(results * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + head * SIZE + lane, narrow(merged, out.dtype.element_ty), lane < SIZE)


def paged_attention(queries: Tensor, kv: Tensor, pages: PageTable) -> Tensor:
    (count, heads, size), (_, kv_heads, slots, _) = queries.shape, kv.shape
    group, columns = heads // kv_heads, max(power_of_two(size), LEAST_SIDE)
    tokens = min(max(_TILE_BYTES // (columns * kv.itemsize), LEAST_SIDE), 64)
    parts = queries.new_empty(count, heads, _SPLITS, size, dtype=torch.float32)
    log_weights, out = parts.new_empty(count, heads, _SPLITS), queries.new_empty(count, heads * size)
    lengths = pages.lengths.contiguous()
    _attend_split[(_SPLITS, kv_heads, count)](
        *(queries.contiguous(), kv, pages.blocks, lengths, parts, log_weights, pages.blocks.stride(0), slots),
        *(kv_heads, group, size, _SPLITS, tokens, max(power_of_two(group), LEAST_SIDE), columns),
        num_warps=2 * kv.itemsize,  # float32 multiplies in registers, and needs more of them
        num_stages=3,
        maxnreg=255,  # ptxas would otherwise spill registers to fit more programs
    )
    _merge_splits[(count * heads,)](parts, log_weights, lengths, out, heads, size, _SPLITS, tokens, columns)
    return out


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
    """Continue the softmax from key `first`. A row is one query head of one token; all share a KV head."""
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
