"""Each head's norm, RoPE and the write to the KV cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from triton_omni.bagel.layers.cache import Attention, CachedAttention
from triton_omni.bagel.layers.fused.interpreter import narrow
from triton_omni.bagel.layers.fused.rows import TILE, load_product, power_of_two, product_arguments, values_of
from triton_omni.bagel.layers.kernels import RMSNorm, RotaryEmbedding
from triton_omni.bagel.linear import Product


@triton.jit(do_not_specialize=["written", "count", "slots"])
def _rope_write(
    qkv: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    written: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row of the tile is one head of one token: a query, a key or a value."""
    HALF: tl.constexpr = SIZE // 2
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = (index // ALL).to(tl.int64), index % ALL
    lane = tl.arange(0, COLUMNS)[None, :]
    real, inside = token < count, lane < HALF
    is_query, is_value, mask = head < HEADS, head >= HEADS + KV_HEADS, real & inside

    at = head * SIZE + lane
    low = load_product(qkv, row_scales, column_scales, bias, token, at, real, inside, ALL * SIZE)
    high = load_product(qkv, row_scales, column_scales, bias, token, at + HALF, real, inside, ALL * SIZE)
    slot = tl.load(written + token, real, 0)
    c, s = tl.load(cos + token * HALF + lane, mask, 0), tl.load(sin + token * HALF + lane, mask, 0)

    inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + EPS)
    a = low * inverse * _gain(q_weight, k_weight, is_query, lane, inside)
    b = high * inverse * _gain(q_weight, k_weight, is_query, lane + HALF, inside)
    low = narrow(tl.where(is_value, low, a * c - b * s), queries.dtype.element_ty)
    high = narrow(tl.where(is_value, high, b * c + a * s), queries.dtype.element_ty)

    as_query = queries + (token * HEADS + head) * SIZE + lane
    tl.store(as_query, low, mask & is_query)
    tl.store(as_query + HALF, high, mask & is_query)
    as_kv = cache + ((head - HEADS).to(tl.int64) * slots + slot) * SIZE + lane
    tl.store(as_kv, low, mask & (head >= HEADS))
    tl.store(as_kv + HALF, high, mask & (head >= HEADS))


@triton.jit
def _gain(
    q_weight: tl.tensor, k_weight: tl.tensor, is_query: tl.tensor, lane: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    of_queries, of_keys = tl.load(q_weight + lane, inside, 0), tl.load(k_weight + lane, inside, 0)
    return tl.where(is_query, of_queries.to(tl.float32), of_keys.to(tl.float32))


def rope_write(
    qkv: Product,
    kv_heads: int,
    norms: tuple[RMSNorm, RMSNorm],
    rotation: RotaryEmbedding,
    attention: Attention,
    layer: int,
) -> Tensor:
    assert isinstance(attention, CachedAttention)
    cache, (count, width) = attention.layers[layer], values_of(qkv).shape
    slots, size = cache.shape[2:]
    heads, columns = width // size - 2 * kv_heads, power_of_two(size // 2)
    queries, rows = cache.new_empty(count, heads, size), TILE // 4 // columns
    _rope_write[(-(-count * (width // size) // rows),)](
        *product_arguments(qkv),
        *(norms[0].weight, norms[1].weight, rotation.cos, rotation.sin),
        *(queries, cache, attention.written, count, slots),
        *(norms[0].eps, heads, kv_heads, size, rows, columns),
        num_warps=4,
    )
    return queries
