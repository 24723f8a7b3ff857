"""A model's sizes, read from its two config files and its tensor shapes."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_omni.api.errors import SetupError, quote

Shapes = Mapping[str, tuple[int, ...]]

LATENT_PATCH = 2
BLOCK_TOKENS = 16  # in one block of a paged KV cache
_VIT_LAYERS = "vit_model.vision_model.encoder.layers"

# The keys of `llm_config.json`, by `TransformerConfig`'s fields.
_SIZE_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "kv_heads": "num_key_value_heads",
    "vocabulary": "vocab_size",
    "context": "max_position_embeddings",
}


def blocks_for(tokens: int, block_tokens: int = BLOCK_TOKENS) -> int:
    return -(-tokens // block_tokens)


@dataclass(frozen=True)
class TransformerConfig:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    rope_theta: float
    norm_eps: float

    def kv_shape(self, tokens: int) -> tuple[int, int, int, int, int]:
        """The layout of KV everywhere: layers, key or value, heads, tokens, head size."""
        return (self.layers, 2, self.kv_heads, tokens, self.head_size)

    def as_json(self) -> dict[str, object]:
        """Return the sizes under the keys of a Hugging Face config."""
        sizes = {key: getattr(self, field) for field, key in _SIZE_KEYS.items()}
        return {**sizes, "rope_theta": self.rope_theta, "rms_norm_eps": self.norm_eps}

    def kv_bytes(self, tokens: int, value_bytes: int) -> int:
        return math.prod(self.kv_shape(tokens)) * value_bytes


@dataclass(frozen=True)
class VitConfig:
    layers: int
    width: int
    mlp_width: int
    heads: int
    patch: int
    grid: int  # the side of the position table


@dataclass(frozen=True)
class VaeConfig:
    widths: tuple[int, ...]  # one for each level, starting at full resolution
    blocks: int
    channels: int


@dataclass(frozen=True)
class BagelConfig:
    transformer: TransformerConfig
    vit: VitConfig
    vae: VaeConfig
    latent_grid: int  # the side of the position table

    @property
    def latent_stride(self) -> int:
        """Pixels along one side of a latent token."""
        return LATENT_PATCH << (len(self.vae.widths) - 1)

    @property
    def latent_size(self) -> int:
        """Numbers in one latent token."""
        return LATENT_PATCH**2 * self.vae.channels

    @property
    def largest_side(self) -> int:
        return self.latent_grid * self.latent_stride


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json copes with a BOM and UTF-16
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def read_config(text_config: Path, vit_config: Path, shapes: Shapes) -> BagelConfig:
    """`config.json` is not read: early revisions of it are not JSON, and its table size is stale."""
    return BagelConfig(
        transformer=_read_transformer(text_config, shapes),
        vit=_read_vit(vit_config, shapes),
        vae=_read_vae(shapes),
        latent_grid=_table_side(shapes, "latent_pos_embed.pos_embed"),
    )


def _read_transformer(path: Path, shapes: Shapes) -> TransformerConfig:
    values = read_json(path)
    rope = values.get("rope_parameters") or values.get("rope_scaling") or {}  # transformers 5, then 4
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise SetupError(f"{path}: scaled rotary positions are not supported, got {quote(rope)}")
    values = {"rms_norm_eps": 1e-6, **rope, **values}

    sizes = {field: _whole(path, values, key) for field, key in _SIZE_KEYS.items()}
    stored = _count(shapes, r"language_model\.model\.layers\.(\d+)\.")
    if stored > sizes["layers"]:
        raise SetupError(f"{path} declares {sizes['layers']} layers, but the weights have {stored}")
    theta, eps = _positive(path, values, "rope_theta"), _positive(path, values, "rms_norm_eps")
    head_size = sizes["width"] // sizes["heads"]
    return TransformerConfig(**sizes, head_size=head_size, rope_theta=theta, norm_eps=eps)


def _read_vit(path: Path, shapes: Shapes) -> VitConfig:
    values = read_json(path)
    layers = _whole(path, values, "num_hidden_layers") - 1  # BAGEL drops SigLIP's last layer
    if (stored := _count(shapes, rf"{re.escape(_VIT_LAYERS)}\.(\d+)\.")) > layers:
        raise SetupError(
            f"{path} makes {layers} layers run, one fewer than its num_hidden_layers, but the weights have "
            f"{_VIT_LAYERS}.{stored - 1}; set it to {stored + 1} if the trainer ran all, or remove the others"
        )
    return VitConfig(
        layers=layers,
        width=_whole(path, values, "hidden_size"),
        mlp_width=_whole(path, values, "intermediate_size"),
        heads=_whole(path, values, "num_attention_heads"),
        patch=_whole(path, values, "patch_size"),
        grid=_table_side(shapes, "vit_pos_embed.pos_embed"),
    )


def _read_vae(shapes: Shapes) -> VaeConfig:
    channels = _leading_size(shapes, "encoder.conv_out.weight") // 2  # a mean and a log variance each
    levels = range(_count(shapes, r"(?:encoder\.down|decoder\.up)\.(\d+)\."))
    return VaeConfig(
        widths=tuple(_leading_size(shapes, f"encoder.down.{level}.block.0.conv1.weight") for level in levels),
        blocks=_count(shapes, r"encoder\.down\.\d+\.block\.(\d+)\."),
        channels=channels,
    )


def _positive(path: Path, values: Mapping[str, Any], key: str) -> float:
    value = values.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise SetupError(f"{path}: {key} must be a positive number, got {quote(value)}")
    return value


def _whole(path: Path, values: Mapping[str, Any], key: str) -> int:
    value = _positive(path, values, key)
    if value != int(value):
        raise SetupError(f"{path}: {key} must be a whole number, got {value}")
    return int(value)


def _count(shapes: Shapes, numbered: str) -> int:
    return 1 + max((int(match[1]) for name in shapes if (match := re.match(numbered, name))), default=-1)


def _leading_size(shapes: Shapes, name: str) -> int:
    if not shapes.get(name):
        raise SetupError(f"the checkpoint is missing the tensor {name}")
    return shapes[name][0]


def _table_side(shapes: Shapes, name: str) -> int:
    rows = _leading_size(shapes, name)
    if math.isqrt(rows) ** 2 != rows:
        raise SetupError(f"the checkpoint's {name} has {rows} rows, which is not a square table")
    return math.isqrt(rows)
