"""Helpers with which kernels read a `Product` and write `Rows`. They do the scaling for 8-bit formats."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_omni.bagel.layers.fused.interpreter import INTERPRETED, narrow
from triton_omni.bagel.layers.kernels import Format
from triton_omni.bagel.linear import Product, Quantised, Rows, Unscaled, quantised

# The elements in one program's tile. The interpreter's cost is per program, so it gets larger tiles.
TILE = 1 << 16 if INTERPRETED else 1 << 12

_STAGES = tl.constexpr(quantised.ROTATED_FEATURES.bit_length() - 1)
_SMALLEST_PEAK = tl.constexpr(quantised.SMALLEST_PEAK)
_LARGEST_INT8 = tl.constexpr(quantised.LARGEST[torch.int8])
_LARGEST_FP8 = tl.constexpr(quantised.LARGEST[torch.float8_e4m3fn])


def power_of_two(least: int) -> int:
    """Round up to a power of two. Triton's own helper takes microseconds a call."""
    return 1 << (least - 1).bit_length()


def tile_shape(columns: int) -> tuple[int, int]:
    columns = max(power_of_two(columns), quantised.ROTATED_FEATURES)
    return max(TILE // columns, 1), columns


def product_arguments(product: Product | None) -> tuple[Tensor | None, ...]:
    """Return a kernel's arguments for `product`: the values, row scales, column scales and bias."""
    return product[:4] if isinstance(product, Unscaled) else (product, None, None, None)


def values_of(product: Product) -> Tensor:
    return product.values if isinstance(product, Unscaled) else product


def new_rows(
    count: int, width: int, device: torch.device, dtype: torch.dtype, into: Format
) -> tuple[Rows, tuple[Tensor | None, ...]]:
    """Allocate a kernel's result. Also return its values and scales, as arguments for the kernel."""
    values = torch.empty(count, width, device=device, dtype=into or dtype)
    if into is None:
        return values, (values, None)
    scales = torch.empty(count, device=device, dtype=torch.float32)
    return Quantised(values, scales), (values, scales)


@triton.jit
def load_product(
    values: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load a tile in float32, with its scales and bias applied, and with zeros outside the masks."""
    x = tl.load(values + rows * WIDTH + columns, row_mask & column_mask, 0).to(tl.float32)
    if row_scales is not None:
        x *= tl.load(row_scales + rows, row_mask, 0)
        x *= tl.load(column_scales + columns, column_mask, 0)
    if bias is not None:
        x += tl.load(bias + columns, column_mask, 0).to(tl.float32)
    return x


@triton.jit
def rotate(tile: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Apply the Hadamard rotation if there are `scales`. Butterflies stay in registers, unlike a `dot`."""
    if scales is not None:
        for stage in tl.static_range(_STAGES):
            if WIDTH % (2 << stage) == 0:
                pairs = tile.reshape(tile.numel >> stage + 1, 2, 1 << stage)
                second = tl.arange(0, 2)[None, :, None].to(tl.float32)
                tile = (tl.sum(pairs, 1, keep_dims=True) - 2 * second * pairs).reshape(tile.shape)
    return tile


@triton.jit
def store_rows(
    out: tl.tensor,
    scales: tl.tensor,
    tiles: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    row_mask: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Store `tiles` side by side, starting at `columns`. With `scales`, they must cover whole rows."""
    dtype: tl.constexpr = out.dtype.element_ty
    if scales is not None:
        peaks = tl.abs(tiles[0])
        for n in tl.static_range(1, len(tiles)):
            peaks = tl.maximum(peaks, tl.abs(tiles[n]))
        peak = tl.maximum(tl.max(peaks, 1, keep_dims=True), _SMALLEST_PEAK)
        scale = peak / (_LARGEST_INT8 if dtype == tl.int8 else _LARGEST_FP8)
        tl.store(scales + rows, scale, row_mask)
    for n in tl.static_range(len(tiles)):
        tile, own = tiles[n], columns + n * columns.numel
        if scales is not None:
            tile *= 1 / scale
        if dtype == tl.int8:
            tile = tl.floor(tile + 0.5)
        tl.store(out + rows * WIDTH + own, narrow(tile, dtype), row_mask & (own < WIDTH))


@triton.jit(do_not_specialize=["count"])
def _quantise(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    tile = load_product(x, None, None, None, rows, columns, rows < count, columns < WIDTH, WIDTH)
    store_rows(out, scales, (rotate(tile, scales, WIDTH),), rows, columns, rows < count, WIDTH)


def quantise(rows: Tensor, into: Format) -> Rows:
    if into is None:
        return rows
    count, width = rows.shape
    result, out = new_rows(count, width, rows.device, rows.dtype, into)
    shape = tile_shape(width)
    _quantise[(-(-count // shape[0]),)](rows.contiguous(), *out, count, width, *shape, num_warps=4)
    return result
