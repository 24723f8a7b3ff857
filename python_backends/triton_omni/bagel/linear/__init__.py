"""The model's linear projections. `tuning` moves each one to the fastest kernel for its device."""

from functools import cache
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_FIXED_ROWS = 16
_FEWER_ROWS = (1, 2, 3, 4, 6, 8, 12)
_WORTH_PROBING = 1 << 20  # on a projection with fewer weights, padding costs next to nothing
_PROBED_RESULTS = 1 << 17  # another order of summation changes about one bfloat16 result in a thousand
# With many more rows, the MLP's product is too large for malloc to reuse, and is paged in at every call.
_CPU_ROWS = 256

_agreeing_rows: dict[object, bool] = {}


@cache
def cpu_has(instructions: str) -> bool:
    return bool(getattr(torch.cpu, f"_is_{instructions}_supported", bool)())


class Quantised(NamedTuple):
    """The input of an 8-bit projection: rows that have been rotated, scaled and rounded."""

    values: Tensor
    scales: Tensor  # float32, one for each row


class Unscaled(NamedTuple):
    """An 8-bit product. Whoever reads it applies the scales, which saves a pass over it."""

    values: Tensor
    row_scales: Tensor
    column_scales: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # the model's dtype, in which the scaled product is returned


Rows = Tensor | Quantised  # what a projection takes
Product = Tensor | Unscaled  # what a projection returns


def scaled(product: Product) -> Tensor:
    if isinstance(product, Tensor):
        return product
    y = product.values * product.row_scales[:, None]  # in float32, without a widened copy beside it
    y.mul_(product.column_scales)
    return (y if product.bias is None else y.add_(product.bias)).to(product.dtype)


class Linear(nn.Linear):
    input_format: ClassVar[torch.dtype | None] = None  # the dtype of `Quantised` rows, if it takes them

    def forward(self, x: Tensor, *, separate_rows: bool = False) -> Tensor:
        return scaled(self.product(x.reshape(-1, x.shape[-1]), separate_rows)).view(*x.shape[:-1], -1)

    def product(self, rows: Rows, separate_rows: bool = False) -> Product:
        """With `separate_rows`, each row of `[rows, features]` gets the same bits whatever is beside it.

        On a GPU the caller ensures that, by always passing the same number of rows.
        """
        assert isinstance(rows, Tensor)
        return self._multiply_separately(rows) if separate_rows and rows.is_cpu else self._multiply(rows)

    def most_rows(self, device: torch.device) -> int | None:
        """Return how many rows one call should get at most, or None if there is no limit."""
        return _CPU_ROWS if device.type == "cpu" else None

    def _multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def _multiply_separately(self, x: Tensor) -> Tensor:
        """A kernel's order of summation depends on the shape, so pad to shapes that give the same bits."""
        products = []
        for rows in x.split(_FIXED_ROWS):
            padding = self._padded_count(len(rows), x.dtype) - len(rows)
            products.append(self._multiply(functional.pad(rows, (0, 0, 0, padding)))[: len(rows)])
        return torch.cat(products) if len(products) > 1 else products[0]

    def _padded_count(self, rows: int, dtype: torch.dtype) -> int:
        if self.in_features * self.out_features >= _WORTH_PROBING:
            for count in _FEWER_ROWS:
                if count >= rows and self._agrees_with_fixed_rows(count, dtype):
                    return count
        return _FIXED_ROWS

    def _agrees_with_fixed_rows(self, count: int, dtype: torch.dtype) -> bool:
        """Check, once for each shape, whether `count` rows get the same bits as `_FIXED_ROWS` do."""
        shape = self.in_features, self.out_features, self.bias is None
        key = type(self), shape, dtype, torch.get_num_threads(), count
        if key not in _agreeing_rows:
            generator = torch.Generator().manual_seed(0)
            blocks = -(-_PROBED_RESULTS // (_FIXED_ROWS * self.out_features))
            _agreeing_rows[key] = all(
                torch.equal(self._multiply(rows), expected)
                for block in torch.randn(blocks, _FIXED_ROWS, self.in_features, generator=generator).to(dtype)
                for rows, expected in zip(block.split(count), self._multiply(block).split(count), strict=True)
                if len(rows) == count  # a shorter remainder would be another shape
            )
        return _agreeing_rows[key]
