"""SwiGLU over the merged gate and up projections."""

import triton
import triton.language as tl

from triton_omni.bagel.layers.fused.rows import (
    TILE,
    load_product,
    new_rows,
    product_arguments,
    rotate,
    store_rows,
    tile_shape,
    values_of,
)
from triton_omni.bagel.layers.kernels import Format
from triton_omni.bagel.linear import Product, Rows


@triton.jit(do_not_specialize=["count"])
def _swiglu(
    gate_up: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + TILES * COLUMNS - 1) // (TILES * COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * (TILES * COLUMNS) + tl.arange(0, COLUMNS)[None, :]
    row_mask = rows < count
    tiles: tl.tuple = ()
    for n in tl.static_range(TILES):
        own = columns + n * COLUMNS
        mask = own < WIDTH
        gate = load_product(gate_up, row_scales, column_scales, bias, rows, own, row_mask, mask, 2 * WIDTH)
        up = load_product(
            gate_up, row_scales, column_scales, bias, rows, WIDTH + own, row_mask, mask, 2 * WIDTH
        )
        tiles += (rotate(gate * tl.sigmoid(gate) * up, scales, WIDTH),)
    store_rows(out, scales, tiles, rows, columns, row_mask, WIDTH)


def swiglu(gate_up: Product, into: Format, separate_rows: bool) -> Rows:
    values = values_of(gate_up)
    count, width = len(values), values.shape[1] // 2
    gated, out = new_rows(count, width, values.device, gate_up.dtype, into)
    rows, columns = tile_shape(min(width, TILE))
    across = -(-width // columns)
    # A row's scale depends on all of it, so one program then holds the row in its registers.
    tiles, programs = (across, 1) if into else (1, across)
    _swiglu[(-(-count // rows) * programs,)](
        *product_arguments(gate_up), *out, count, width, rows, columns, tiles, num_warps=16 if into else 8
    )
    return gated
