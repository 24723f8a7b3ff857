"""Attention for single tokens, straight from a paged cache.

A row's context is cut into splits that are computed side by side and then merged. The cuts depend on the
row's length alone, so its bits owe nothing to its neighbours, and one grid serves every length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_omni.bagel.layers.cache import PageTable
from triton_omni.bagel.layers.fused.interpreter import INTERPRETED, narrow
from triton_omni.bagel.layers.fused.rows import power_of_two
from triton_omni.bagel.layers.fused.softmax import LEAST_SIDE, attend_tile
from triton_omni.bagel.spec.config import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_SPLITS = 2 if INTERPRETED else 32  # enough for one row to fill a GPU
_TILE_BYTES = 1 << 14  # of keys, at a time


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
    """The query heads that share a KV head, over one split: its softmax's result and its total weight."""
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
        maxnreg=255,  # or ptxas spills to fit more programs
    )
    _merge_splits[(count * heads,)](parts, log_weights, lengths, out, heads, size, _SPLITS, tokens, columns)
    return out
