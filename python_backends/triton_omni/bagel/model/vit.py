"""The vision encoder (SigLIP), and the connector that brings it to the transformer's width."""

from torch import Tensor, nn
from torch.nn import functional

from triton_omni.bagel.layers.attention import attend
from triton_omni.bagel.linear import Linear
from triton_omni.bagel.model.patches import PositionTable, patchify
from triton_omni.bagel.spec.config import VitConfig

_EPS = 1e-6


class _Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.fc1 = Linear(inputs, hidden)
        self.fc2 = Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.fc2(functional.gelu(self.fc1(x), approximate="tanh"))
        return y


class _Layer(nn.Module):
    def __init__(self, config: VitConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.layer_norm1 = nn.LayerNorm(config.width, _EPS)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear(config.width, config.width) for _ in range(4)
        )
        self.layer_norm2 = nn.LayerNorm(config.width, _EPS)
        self.mlp = _Mlp(config.width, config.mlp_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.layer_norm1(x)
        queries, keys, values = (
            project(normed).unflatten(-1, (self.heads, -1))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        x = x + self.out_proj(attend(queries, keys.transpose(-3, -2), values.transpose(-3, -2)))
        y: Tensor = x + self.mlp(self.layer_norm2(x))
        return y


class Vit(nn.Module):
    def __init__(self, config: VitConfig, transformer_width: int) -> None:
        super().__init__()
        self.patch = config.patch
        self.patch_embedding = Linear(3 * config.patch**2, config.width)
        self.position_embedding = PositionTable(config.grid, config.width)
        self.layers = nn.Sequential(*(_Layer(config) for _ in range(config.layers)))
        self.post_layernorm = nn.LayerNorm(config.width, _EPS)
        self.connector = _Mlp(config.width, transformer_width, transformer_width)
        self.token_positions = PositionTable(config.grid, transformer_width)

    def forward(self, pixels: Tensor) -> Tensor:
        """`[batch, 3, height, width]` in [-1, 1] to the transformer's input, `[batch, patches, width]`."""
        grid = pixels.shape[2] // self.patch, pixels.shape[3] // self.patch
        x = self.patch_embedding(patchify(pixels, self.patch)) + self.position_embedding(*grid)
        tokens: Tensor = self.connector(self.post_layernorm(self.layers(x))) + self.token_positions(*grid)
        return tokens
