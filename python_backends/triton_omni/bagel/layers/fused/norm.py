"""The residual addition and RMSNorm, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_omni.bagel.layers.fused.interpreter import narrow
from triton_omni.bagel.layers.fused.rows import (
    load_product,
    new_rows,
    product_arguments,
    rotate,
    store_rows,
    tile_shape,
)
from triton_omni.bagel.layers.kernels import Format, RMSNorm
from triton_omni.bagel.linear import Product, Rows


@triton.jit(do_not_specialize=["count"])
def _add_norm(
    hidden: tl.tensor,
    summed: tl.tensor,
    update: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    row_mask, column_mask = rows < count, columns < WIDTH
    gain = tl.load(weight + columns, column_mask, 0).to(tl.float32)
    x = load_product(hidden, None, None, None, rows, columns, row_mask, column_mask, WIDTH)
    if update is not None:
        x += load_product(
            update, row_scales, column_scales, bias, rows, columns, row_mask, column_mask, WIDTH
        )
        rounded = narrow(x, summed.dtype.element_ty)
        tl.store(summed + rows * WIDTH + columns, rounded, row_mask & column_mask)
        x = rounded.to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPS) * gain
    store_rows(out, scales, (rotate(normed, scales, WIDTH),), rows, columns, row_mask, WIDTH)


def add_norm(hidden: Tensor, update: Product | None, norm: RMSNorm, into: Format) -> tuple[Tensor, Rows]:
    hidden = hidden.contiguous()
    count, width = hidden.shape
    summed = hidden if update is None else torch.empty_like(hidden)
    normed, out = new_rows(count, width, hidden.device, hidden.dtype, into)
    shape = tile_shape(width)
    _add_norm[(-(-count // shape[0]),)](
        hidden,
        summed,
        *product_arguments(update),
        norm.weight,
        *out,
        count,
        norm.eps,
        width,
        *shape,
        num_warps=8,
    )
    return summed, normed
