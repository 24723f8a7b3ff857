"""Projections and attention, each on the fastest kernel that the device has."""

import threading
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

_FIXED_ROWS = 16
_WIDENED_ELEMENTS = 1 << 24
_scratch = threading.local()


class Linear(nn.Linear):
    """`linear`, optionally followed by SiLU or by a product. `tune` swaps in a faster subclass."""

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
        # A matrix product picks its order of summation by shape, so the shape must never change.
        padded = functional.pad(x, (0, 0, 0, -len(x) % _FIXED_ROWS))
        return torch.cat([self._multiply(rows) for rows in padded.split(_FIXED_ROWS)])[: len(x)]


class _PackedLinear(Linear):
    """oneDNN, with the weight stored once in the layout that its kernel reads."""

    _packed: Tensor

    def pack(self) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), 256)
        del self.weight

    def _fused(self, x: Tensor, silu: bool, times: Tensor | None) -> Tensor:
        if times is not None and silu:
            return self._fused(x, True, None).mul_(times)
        pointwise = torch.ops.mkldnn._linear_pointwise
        y: Tensor = (
            pointwise(x, self._packed, self.bias, "swish" if silu else "none", [], "")
            if times is None
            else pointwise.binary(x, times, self._packed, self.bias, "mul")
        )
        return y

    def _multiply(self, x: Tensor) -> Tensor:
        return self._fused(x, False, None)


class _WidenedLinear(Linear):
    """bfloat16 on a CPU without instructions for it, where float32 multiplies seven times as fast.

    The weight is widened a slice at a time, so the model keeps its size.
    """

    def _multiply(self, x: Tensor) -> Tensor:
        if x.numel() <= 8 * self.in_features:  # too few rows to repay the widening
            return super()._multiply(x)
        if not hasattr(_scratch, "weight"):
            _scratch.weight = torch.empty(_WIDENED_ELEMENTS)
        wide, y = x.float(), x.new_empty(*x.shape[:-1], self.out_features)
        step = _WIDENED_ELEMENTS // self.in_features
        for start in range(0, self.out_features, step):
            part = slice(start, start + step)
            narrow = self.weight[part]
            weight = _scratch.weight[: narrow.numel()].view_as(narrow).copy_(narrow)
            bias = None if self.bias is None else self.bias[part].float()
            y[..., part] = functional.linear(wide, weight, bias)
        return y

    def _multiply_separately(self, x: Tensor) -> Tensor:
        return torch.cat([functional.linear(row, self.weight, self.bias) for row in x.split(1)])


def tune(module: nn.Module) -> None:
    """Move every CPU projection in `module` to its fast kernel. It can then no longer be trained or saved."""
    for linear in module.modules():
        if type(linear) is not Linear or linear.weight.device.type != "cpu":
            continue
        if _can_pack(linear.weight.dtype):
            _pack(linear)
        elif linear.weight.dtype == torch.bfloat16:
            linear.__class__ = _WidenedLinear


def _pack(linear: Linear) -> None:
    linear.__class__ = _PackedLinear
    assert isinstance(linear, _PackedLinear)
    linear.pack()


@cache
def _can_pack(dtype: torch.dtype) -> bool:
    """The packed operators are private to torch and need the right CPU, so try them before trusting them."""
    linear = Linear(64, 64, device="meta", dtype=dtype)
    numbers = torch.arange(64 * 64).sin().view(64, 64).to(dtype)
    linear.weight, linear.bias = nn.Parameter(numbers / 8), nn.Parameter(numbers[0])

    def results() -> Tensor:
        return torch.cat([linear(numbers), linear(numbers, silu=True), linear(numbers, times=numbers)])

    with torch.no_grad():
        expected = results()
        try:
            _pack(linear)
            return torch.allclose(results(), expected, rtol=0.02, atol=0.02)
        except (AttributeError, RuntimeError):
            return False


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Grouped-query attention, `[..., tokens, heads, size]` to `[..., tokens, heads * size]`.

    Keys and values are `[..., kv_heads, context, size]`. `mask` comes from `causal_mask`.
    """
    *batch, tokens, heads, size = queries.shape
    kv_heads, context = keys.shape[-3:-1]
    # Heads that share keys become extra queries, which every fused kernel accepts without copying keys.
    stacked = queries.transpose(-3, -2).reshape(-1, kv_heads, heads // kv_heads * tokens, size)
    keys, values = (x.reshape(-1, kv_heads, context, size) for x in (keys, values))
    attended = functional.scaled_dot_product_attention(stacked, keys, values, mask)
    return attended.reshape(*batch, heads, tokens, size).transpose(-3, -2).flatten(-2)


def causal_mask(tokens: int, context: int, group: int, like: Tensor) -> Tensor:
    """The mask for the last `tokens` of a context, with `group` query heads to a KV head."""
    return like.new_full((tokens, context), -torch.inf).triu_(context - tokens + 1).repeat(group, 1)
