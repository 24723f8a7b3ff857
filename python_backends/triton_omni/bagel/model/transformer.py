"""The mixture of transformers: two experts with their own weights, which share attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from triton_omni.bagel.layers.cache import Attention
from triton_omni.bagel.layers.kernels import PLAIN, RMSNorm, RotaryEmbedding
from triton_omni.bagel.linear import Linear, Product, Rows, scaled
from triton_omni.bagel.linear.low_rank import Adapter, ScaledAdapter
from triton_omni.bagel.spec.config import TransformerConfig
from triton_omni.device.streams import ONE_STREAM, SecondStream

# The residual stream, and an MLP's output that is still to be added. The next norm's kernel adds it.
Residual = tuple[Tensor, Product | None]


@dataclass(frozen=True)
class TokenGroup:
    """Tokens that go through one expert together."""

    expert: "Expert"
    embeddings: Tensor  # [tokens, width]
    rotation: RotaryEmbedding
    attention: Attention
    kv_only: bool = False  # nothing reads the output, so most of the last layer is skipped
    separate_rows: bool = False  # the rows belong to different requests
    lora: ScaledAdapter | None = None

    def multiply(self, rows: Rows, projection: Linear, place: tuple[int, str]) -> Product:
        """Apply a projection and the group's adapter. `place` is the projection's layer and name."""
        if self.lora and (update := self.lora.adapter.updates.get(place)):
            return update.product(projection, rows, self.lora.scale)
        return projection.product(rows, self.separate_rows)


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.kv_heads = config.kv_heads
        self.input_layernorm = RMSNorm(config.width, config.norm_eps)
        self.qkv_proj = Linear(config.width, (config.heads + 2 * config.kv_heads) * config.head_size)
        self.q_norm = RMSNorm(config.head_size, config.norm_eps)
        self.k_norm = RMSNorm(config.head_size, config.norm_eps)
        self.o_proj = Linear(config.heads * config.head_size, config.width, bias=False)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps)
        self.gate_up_proj = Linear(config.width, 2 * config.mlp_width, bias=False)
        self.down_proj = Linear(config.mlp_width, config.width, bias=False)

    def project(self, residual: Residual, group: TokenGroup, index: int) -> tuple[Tensor, Tensor]:
        """Run the layer up to attention. Write the keys and values, and return hidden states and queries."""
        kernels, qkv_proj = group.expert.kernels, self.qkv_proj
        hidden, normed = kernels.add_norm(*residual, self.input_layernorm, qkv_proj.input_format)
        qkv, norms = group.multiply(normed, qkv_proj, (index, "qkv_proj")), (self.q_norm, self.k_norm)
        return hidden, kernels.rope_write(qkv, self.kv_heads, norms, group.rotation, group.attention, index)

    def finish(self, hidden: Tensor, attended: Tensor, group: TokenGroup, index: int) -> Residual:
        """Run the rest of the layer after attention, in chunks of rows if the projections need that."""
        most = self.gate_up_proj.most_rows(hidden.device)
        if most is None or len(hidden) <= most:
            return self._finish_rows(hidden, attended, group, index)
        chunks = -(-len(hidden) // most)
        pairs = zip(hidden.chunk(chunks), attended.chunk(chunks), strict=True)
        residuals = (self._finish_rows(*pair, group, index) for pair in pairs)
        return torch.cat([states + scaled(update) for states, update in residuals]), None

    def _finish_rows(
        self, hidden: Tensor, attended: Tensor, group: TokenGroup, index: int
    ) -> tuple[Tensor, Product]:
        kernels, separate, into = group.expert.kernels, group.separate_rows, self.o_proj.input_format
        update = group.multiply(kernels.quantise(attended, into), self.o_proj, (index, "o_proj"))
        hidden, normed = kernels.add_norm(hidden, update, self.post_attention_layernorm, into)
        del update  # memory peaks in the MLP, so each tensor is freed as early as possible
        gate_up = group.multiply(normed, self.gate_up_proj, (index, "gate_up_proj"))
        del normed
        gated = kernels.swiglu(gate_up, into, separate)
        del gate_up
        return hidden, group.multiply(gated, self.down_proj, (index, "down_proj"))


class Expert(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.kernels = PLAIN
        self.adapters: dict[str, Adapter] = {}  # those of `--lora`, by digest
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)

    def layer(self, index: int) -> Layer:
        layer = self.layers[index]
        assert isinstance(layer, Layer)
        return layer

    def make_room(self) -> None:
        """Free device memory that the next pass can fill again. Only an `OffloadedExpert` has any."""

    def output(self, residual: Residual) -> Tensor:
        _, normed = self.kernels.add_norm(*residual, self.norm, None)
        assert isinstance(normed, Tensor)
        return normed


def run_layers(groups: Sequence[TokenGroup], for_first: SecondStream = ONE_STREAM) -> list[Tensor | None]:
    """Return each group's final, normed hidden states, or None for a `kv_only` group.

    In each layer all groups write before any attends, so groups can see each other. A first group that is
    `kv_only` can have a CUDA stream of its own.
    """
    residuals: list[Residual] = [(group.embeddings, None) for group in groups]
    with for_first.forked():
        for index in range(len(groups[0].expert.layers)):
            _run_layer(index, groups, residuals, for_first)
    return [None if g.kv_only else g.expert.output(last) for g, last in zip(groups, residuals, strict=True)]


def _run_layer(
    index: int, groups: Sequence[TokenGroup], residuals: list[Residual], for_first: SecondStream
) -> None:
    """Update `residuals` in place, so that the previous layer's are freed before the MLP's memory peak."""
    layers, projected = [group.expert.layer(index) for group in groups], []
    streams = [for_first, *[ONE_STREAM] * len(groups[1:])]
    for n, group in enumerate(groups):
        with streams[n].use():
            projected.append(layers[n].project(residuals[n], group, index))
    for_first.meet()
    for group in groups:
        group.attention.flush(index)
    residuals[:] = [(hidden, None) for hidden, _ in projected]
    for n, (group, (hidden, queries)) in enumerate(zip(groups, projected, strict=True)):
        if index < len(group.expert.layers) - 1 or not group.kv_only:
            with streams[n].use():
                residuals[n] = layers[n].finish(hidden, group.attention.attend(index, queries), group, index)
