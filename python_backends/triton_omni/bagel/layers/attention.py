"""Dense grouped-query attention, and which of PyTorch's kernels computes it.

Queries are `[..., tokens, heads, size]`, keys and values `[..., kv_heads, context, size]`, and a result is
`[..., tokens, heads * size]`.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.bagel.linear import cpu_has

_MANY_QUERIES, _QUERY_BLOCK = 64, 1024

KeysAndValues = tuple[Tensor, Tensor]


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """`mask` has one row for each query of each head in a group, as `causal_mask` makes it."""
    if mask is None and _flash_suits(queries):
        return _flash(queries, keys, values, causal=False)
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


class Causal:
    """Causal attention for the last tokens of one context. If it needs a mask, all layers share one."""

    def __init__(self) -> None:
        self._mask: Tensor | None = None

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if _flash_suits(queries):
            return _flash(queries, keys, values, causal=True)
        if self._mask is None:
            (tokens, heads, _), (kv_heads, context, _) = queries.shape, keys.shape
            self._mask = causal_mask(tokens, context, heads // kv_heads, queries)
        return attend(queries, keys, values, self._mask)


def causal_mask(tokens: int, context: int, group: int, like: Tensor) -> Tensor:
    """The mask for the last `tokens` of a context, with `group` query heads to a KV head."""
    return like.new_full((tokens, context), -torch.inf).triu_(context - tokens + 1).repeat(group, 1)


@cache
def _architecture(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def _flash_suits(queries: Tensor) -> bool:
    size = queries.shape[-1]
    takes = queries.is_cuda and queries.dtype == torch.bfloat16 and size % 8 == 0 and size <= 256
    return takes and _architecture(queries.device) >= 8


def _flash(queries: Tensor, keys: Tensor, values: Tensor, *, causal: bool) -> Tensor:
    """Call FlashAttention by name, as `sdpa_kernel` affects all threads. Its mask ends at the last key."""
    if queries.ndim == 3:
        return _flash(queries[None], keys[None], values[None], causal=causal)[0]
    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    attended: Tensor = flash(queries.transpose(1, 2), keys, values, is_causal=causal)[0]
    return attended.transpose(1, 2).flatten(2)


def gives_weights(queries: Tensor) -> bool:
    """Whether `attend_with_weights` is fastest here. A CPU says yes, so the interpreter can test it."""
    if queries.is_cpu:
        return True
    return _flash_suits(queries) and queries.shape[-1] <= 128 and _architecture(queries.device) in (9, 10)


def attend_with_weights(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return one context's attention and its log-sum-exp, `[heads, tokens]`. Both are contiguous."""
    batch = queries.transpose(0, 1)[None], keys[None], values[None]
    if queries.is_cuda:
        attended, logs, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(*batch, None, True)
    else:
        attended, logs = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(*batch)
    return attended[0].transpose(0, 1).contiguous(), logs.contiguous()


def _products_beat_fusion(queries: Tensor) -> bool:
    """With AVX-512's bfloat16 instructions and no AMX, oneDNN's products beat the fused kernel."""
    suits = queries.is_cpu and queries.dtype == torch.bfloat16 and not queries.requires_grad
    has_operator = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return suits and cpu_has("avx512_bf16") and not cpu_has("amx_tile") and has_operator


def _attend_in_blocks(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend with one block of queries at a time. Scores are float32, as large ones need the precision."""
    scaled = keys.float() * keys.shape[-1] ** -0.5
    attended = []
    for head, own_keys, own_values in zip(*(x.flatten(0, 1) for x in (queries, scaled, values)), strict=True):
        for block in head.split(_QUERY_BLOCK):
            scores = torch.ops.mkldnn._linear_pointwise(
                block.float(), own_keys.contiguous(), None, "none", [], ""
            )
            attended.append(scores.softmax(-1).to(values.dtype) @ own_values)
    return torch.cat(attended)
