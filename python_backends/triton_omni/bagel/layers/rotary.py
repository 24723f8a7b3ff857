"""Rotary position embedding (RoPE)."""

import torch
from torch import Tensor

from triton_omni.bagel.spec.config import TransformerConfig


class RotaryEmbedding:
    """Half-rotation RoPE at `positions`, `[tokens]`. A position is not a cache slot."""

    def __init__(self, positions: Tensor, config: TransformerConfig) -> None:
        exponents = torch.arange(0, config.head_size, 2, device=positions.device) / config.head_size
        angles = positions[:, None, None].float() * (1.0 / config.rope_theta**exponents)
        self.cos, self.sin = angles.cos(), angles.sin()  # [tokens, 1, half a head]

    def __call__(self, heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return torch.cat([low * self.cos - high * self.sin, high * self.cos + low * self.sin], -1)
