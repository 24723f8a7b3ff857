"""A layer's work between its matrix products, in plain PyTorch. `fused` has a version of each kernel.

`into` is the 8-bit format of the next projection, if it has one. A fused kernel writes its rows in that
format, while a plain one leaves the quantising to the projection.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields

import torch
from torch import Tensor, nn
from torch.nn import functional

from triton_omni.bagel.layers.attention import KeysAndValues, attend
from triton_omni.bagel.layers.cache import Attention, PageTable
from triton_omni.bagel.linear import Product, Rows, scaled
from triton_omni.bagel.spec.config import TransformerConfig

Format = torch.dtype | None


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * wide.square().mean(-1, keepdim=True).add(self.eps).rsqrt() * self.weight).to(x.dtype)


class RotaryEmbedding:
    """Half-rotation RoPE at `positions`, `[tokens]`. A position is not a cache slot."""

    def __init__(self, positions: Tensor, config: TransformerConfig) -> None:
        exponents = torch.arange(0, config.head_size, 2, device=positions.device) / config.head_size
        angles = positions[:, None, None].float() * (1.0 / config.rope_theta**exponents)
        self.cos, self.sin = angles.cos(), angles.sin()  # [tokens, 1, half a head]

    def __call__(self, heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return torch.cat([low * self.cos - high * self.sin, high * self.cos + low * self.sin], -1)


def add_norm(hidden: Tensor, update: Product | None, norm: RMSNorm, into: Format) -> tuple[Tensor, Rows]:
    """Return the residual stream with `update` added, and its norm."""
    if update is not None:
        hidden = hidden + scaled(update)
    return hidden, norm(hidden)


def rope_write(
    qkv: Product,
    kv_heads: int,
    norms: tuple[RMSNorm, RMSNorm],
    rotation: RotaryEmbedding,
    attention: Attention,
    layer: int,
) -> Tensor:
    """Norm and rotate the queries' and keys' heads. Write the keys and values, and return the queries."""
    q_norm, k_norm = norms
    heads = scaled(qkv).view(len(rotation.cos), -1, len(q_norm.weight))
    queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], 1)
    attention.write(layer, rotation(k_norm(keys.float())).to(heads.dtype), values)
    return rotation(q_norm(queries.float())).to(heads.dtype)


def swiglu(gate_up: Product, into: Format, separate_rows: bool) -> Rows:
    gate, up = scaled(gate_up).chunk(2, -1)
    if separate_rows and gate.is_cpu:
        # The built-in SiLU rounds a thread's last elements differently, so rows would affect each other.
        return (gate.float() / (1 + gate.float().neg().exp())).to(up.dtype) * up
    return functional.silu(gate).mul_(up)


def quantise(rows: Tensor, into: Format) -> Rows:
    """Quantise rows that no other kernel has produced. The plain version leaves that to the projection."""
    return rows


def paged_attention(queries: Tensor, kv: Tensor, pages: PageTable) -> Tensor:
    """Attend with one token for each row of `pages`. `kv` is one layer of a `CachedAttention`."""
    slots, own = pages.padded
    keys, values = kv.index_select(2, slots).unflatten(2, (len(queries), -1)).transpose(1, 2)
    stacked = queries.unflatten(1, (kv.shape[1], -1))  # heads that share keys become extra queries
    return functional.scaled_dot_product_attention(stacked, keys, values, own).flatten(1)


def span_attention(queries: Tensor, contexts: Sequence[KeysAndValues]) -> Tensor:
    """Split the queries evenly among the contexts. Each query attends to the whole of its context."""
    pairs = zip(queries.chunk(len(contexts)), contexts, strict=True)
    attended = [attend(own, *context) for own, context in pairs]
    return torch.cat(attended) if len(attended) > 1 else attended[0]


@dataclass(frozen=True)
class Kernels:
    """The kernels that an expert computes with. `selection` chooses them for a device."""

    add_norm: Callable[[Tensor, Product | None, RMSNorm, Format], tuple[Tensor, Rows]]
    rope_write: Callable[[Product, int, tuple[RMSNorm, RMSNorm], RotaryEmbedding, Attention, int], Tensor]
    swiglu: Callable[[Product, Format, bool], Rows]
    quantise: Callable[[Tensor, Format], Rows]
    paged_attention: Callable[[Tensor, Tensor, PageTable], Tensor]
    span_attention: Callable[[Tensor, Sequence[KeysAndValues]], Tensor]

    def is_plain(self, name: str) -> bool:
        return getattr(self, name) is getattr(PLAIN, name)

    def __str__(self) -> str:
        plain = [name for name in KERNEL_NAMES if self.is_plain(name)]
        if len(plain) == len(KERNEL_NAMES):
            return "plain"
        return f"fused except {', '.join(plain)}" if plain else "fused"


KERNEL_NAMES = tuple(field.name for field in fields(Kernels))
PLAIN = Kernels(add_norm, rope_write, swiglu, quantise, paged_attention, span_attention)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current for fused kernels, in a thread that has not adopted a `StageStream`."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
