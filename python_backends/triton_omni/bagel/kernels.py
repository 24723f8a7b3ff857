"""The two operations that take the time: projections and attention. `tuning` picks faster projections."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

_FIXED_ROWS = 16
_FEWER_ROWS = (1, 2, 3, 4, 6, 8, 12)
_WORTH_PROBING = 1 << 20  # weights; with fewer, padding costs next to nothing
_PROBED_RESULTS = 1 << 17  # another order of summation changes about one bfloat16 result in a thousand
_MANY_QUERIES, _QUERY_BLOCK = 64, 1024

_agreeing_rows: dict[object, bool] = {}


@cache
def cpu_has(instructions: str) -> bool:
    return bool(getattr(torch.cpu, f"_is_{instructions}_supported", bool)())


class Linear(nn.Linear):
    """`linear`, optionally followed by SiLU or by a product."""

    def forward(
        self, x: Tensor, *, silu: bool = False, times: Tensor | None = None, separate_rows: bool = False
    ) -> Tensor:
        """With `separate_rows`, each row of `[rows, features]` gets the same bits whatever is beside it.

        That holds on a CPU only; a GPU keeps its usual batching.
        """
        if not separate_rows or x.is_cuda:
            return self._fused(x, silu, times)
        y = self._multiply_separately(x)
        if silu:
            # The built-in SiLU rounds the elements at the end of a thread's share in another way.
            y = (y.float() / (1 + y.float().neg().exp())).to(y.dtype)
        return y if times is None else y * times

    def _fused(self, x: Tensor, silu: bool, times: Tensor | None) -> Tensor:
        y = self._multiply(x)
        if silu:
            y = functional.silu(y, inplace=not y.requires_grad)
        if times is None:
            return y
        return y * times if y.requires_grad else y.mul_(times)

    def _multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def _multiply_separately(self, x: Tensor) -> Tensor:
        """A matrix product picks its order of summation by shape, so only shapes that agree are used."""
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
        """No kernel promises this, so it is tried once for each shape."""
        shape = self.in_features, self.out_features, self.bias is None
        key = type(self), shape, dtype, torch.get_num_threads(), count
        if key not in _agreeing_rows:
            generator = torch.Generator().manual_seed(0)
            blocks = -(-_PROBED_RESULTS // (_FIXED_ROWS * self.out_features))
            _agreeing_rows[key] = all(
                torch.equal(self._multiply(rows), expected)
                for block in torch.randn(blocks, _FIXED_ROWS, self.in_features, generator=generator).to(dtype)
                for rows, expected in zip(block.split(count), self._multiply(block).split(count), strict=True)
                if len(rows) == count  # a shorter rest is another shape
            )
        return _agreeing_rows[key]


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Grouped-query attention, `[..., tokens, heads, size]` to `[..., tokens, heads * size]`.

    Keys and values are `[..., kv_heads, context, size]`. `mask` comes from `causal_mask`.
    """
    *batch, tokens, heads, size = queries.shape
    kv_heads, context = keys.shape[-3:-1]
    # Heads that share keys become extra queries, which every fused kernel accepts without copying keys.
    stacked = queries.transpose(-3, -2).reshape(-1, kv_heads, heads // kv_heads * tokens, size)
    keys, values = (x.reshape(-1, kv_heads, context, size) for x in (keys, values))
    if mask is None and tokens >= _MANY_QUERIES and _products_beat_fusion(queries):
        attended = _attend_in_blocks(stacked, keys, values)
    else:
        attended = functional.scaled_dot_product_attention(stacked, keys, values, mask)
    return attended.reshape(*batch, heads, tokens, size).transpose(-3, -2).flatten(-2)


def _products_beat_fusion(queries: Tensor) -> bool:
    """With AVX-512's bfloat16 instructions and no AMX, oneDNN's products beat the fused kernel."""
    suits = queries.is_cpu and queries.dtype == torch.bfloat16 and not queries.requires_grad
    has_operator = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return suits and cpu_has("avx512_bf16") and not cpu_has("amx_tile") and has_operator


def _attend_in_blocks(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Only one block's scores exist at a time. They are in float32, as large ones need its digits."""
    scaled = keys.float() * keys.shape[-1] ** -0.5
    attended = []
    for head, own_keys, own_values in zip(*(x.flatten(0, 1) for x in (queries, scaled, values)), strict=True):
        for block in head.split(_QUERY_BLOCK):
            scores = torch.ops.mkldnn._linear_pointwise(
                block.float(), own_keys.contiguous(), None, "none", [], ""
            )
            attended.append(scores.softmax(-1).to(values.dtype) @ own_values)
    return torch.cat(attended)


def causal_mask(tokens: int, context: int, group: int, like: Tensor) -> Tensor:
    """The mask for the last `tokens` of a context, with `group` query heads to a KV head."""
    return like.new_full((tokens, context), -torch.inf).triu_(context - tokens + 1).repeat(group, 1)
