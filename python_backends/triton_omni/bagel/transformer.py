"""The mixture of transformers: two experts with their own weights, which share attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from triton_omni.bagel.config import TransformerConfig
from triton_omni.bagel.kernels import Linear

# More rows of the MLP's width would outgrow what malloc reuses, and be paged in afresh for every product.
_CPU_ROWS = 360


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * wide.square().mean(-1, keepdim=True).add(self.eps).rsqrt() * self.weight).to(x.dtype)


class Rotation:
    """Half-rotation RoPE at `positions`, `[..., tokens]`. A position is not a cache slot."""

    def __init__(self, positions: Tensor, config: TransformerConfig) -> None:
        exponents = torch.arange(0, config.head_size, 2, device=positions.device) / config.head_size
        angles = positions[..., None, None].float() * (1.0 / config.rope_theta**exponents)
        self._cos, self._sin = angles.cos(), angles.sin()

    def __call__(self, heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return torch.cat([low * self._cos - high * self._sin, high * self._cos + low * self._sin], -1)


class Attention(Protocol):
    """Where some tokens keep their KV, and what they see. Tensors are `[..., tokens, heads, size]`."""

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None: ...

    def attend(self, layer: int, queries: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class TokenGroup:
    """Tokens that go through one expert together."""

    expert: "Expert"
    embeddings: Tensor  # [..., tokens, width]
    rotation: Rotation
    attention: Attention
    kv_only: bool = False  # nothing reads the output, so most of the last layer is skipped
    separate_rows: bool = False  # the rows belong to different requests


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.head_counts = [config.heads, config.kv_heads, config.kv_heads]
        self.input_layernorm = RMSNorm(config.width, config.norm_eps)
        self.qkv_proj = Linear(config.width, sum(self.head_counts) * config.head_size)
        self.q_norm = RMSNorm(config.head_size, config.norm_eps)
        self.k_norm = RMSNorm(config.head_size, config.norm_eps)
        self.o_proj = Linear(config.heads * config.head_size, config.width, bias=False)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps)
        self.gate_proj = Linear(config.width, config.mlp_width, bias=False)
        self.up_proj = Linear(config.width, config.mlp_width, bias=False)
        self.down_proj = Linear(config.mlp_width, config.width, bias=False)

    def project(self, hidden: Tensor, group: TokenGroup) -> tuple[Tensor, Tensor, Tensor]:
        """Everything before attention: queries, keys and values."""
        # Guidance branches enter the first layer as views of the same tokens.
        distinct = hidden[:1] if hidden.ndim == 3 and hidden.stride(0) == 0 else hidden
        heads = self.qkv_proj(self.input_layernorm(distinct), separate_rows=group.separate_rows)
        queries, keys, values = heads.unflatten(-1, (sum(self.head_counts), -1)).split(self.head_counts, -2)
        queries = group.rotation(self.q_norm(queries.float()))
        keys = group.rotation(self.k_norm(keys.float()))
        return queries.to(values.dtype), keys.to(values.dtype), values.expand_as(keys)

    def finish(self, hidden: Tensor, attended: Tensor, group: TokenGroup) -> Tensor:
        """Everything after attention."""
        pieces = 1 if hidden.is_cuda else -(-hidden.shape[:-1].numel() // _CPU_ROWS)
        if pieces == 1:
            return self._finish_rows(hidden, attended, group.separate_rows)
        pairs = zip(hidden.flatten(0, -2).chunk(pieces), attended.flatten(0, -2).chunk(pieces), strict=True)
        return torch.cat([self._finish_rows(*pair, group.separate_rows) for pair in pairs]).view_as(hidden)

    def _finish_rows(self, hidden: Tensor, attended: Tensor, separate: bool) -> Tensor:
        hidden = hidden + self.o_proj(attended, separate_rows=separate)
        normed = self.post_attention_layernorm(hidden)
        gate = self.gate_proj(normed, silu=True, separate_rows=separate)
        gated = self.up_proj(normed, times=gate, separate_rows=separate)
        output: Tensor = hidden + self.down_proj(gated, separate_rows=separate)
        return output


class Expert(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)

    def layer(self, index: int) -> Layer:
        layer = self.layers[index]
        assert isinstance(layer, Layer)
        return layer


def run_layers(groups: Sequence[TokenGroup]) -> list[Tensor | None]:
    """Return each group's final, normed hidden states, or None for a `kv_only` group.

    In each layer all groups write before any attends, so groups can see each other.
    """
    hidden = [group.embeddings for group in groups]
    depth = len(groups[0].expert.layers)
    for layer in range(depth):
        queries = []
        for group, states in zip(groups, hidden, strict=True):
            group_queries, keys, values = group.expert.layer(layer).project(states, group)
            group.attention.write(layer, keys, values)
            queries.append(group_queries)
        for index, group in enumerate(groups):
            if layer < depth - 1 or not group.kv_only:
                attended = group.attention.attend(layer, queries[index])
                hidden[index] = group.expert.layer(layer).finish(hidden[index], attended, group)
    return [None if g.kv_only else g.expert.norm(states) for g, states in zip(groups, hidden, strict=True)]
