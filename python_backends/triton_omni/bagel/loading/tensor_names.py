"""Maps the model's parameters to the checkpoint's tensors."""

import re
from collections.abc import Mapping

import torch
from torch import nn

from triton_omni.bagel.files.components import EMBEDDINGS
from triton_omni.bagel.model.models import ImageModel, TextModel
from triton_omni.bagel.spec.config import BagelConfig, Shapes, TransformerConfig

_LAYER = r"language_model.model.layers.\1"
_VIT = "vit_model.vision_model"

# The first pattern that matches the start of a parameter's name applies.
# `{gen}` marks where the image expert's names differ from the text expert's.
_RENAMES = {
    r"\w+_expert\.layers\.(\d+)\.(\w+_layernorm)": rf"{_LAYER}.\2{{gen}}",
    r"\w+_expert\.layers\.(\d+)\.((?:gate_up|down)_proj)": rf"{_LAYER}.mlp{{gen}}.\2",
    r"\w+_expert\.layers\.(\d+)\.(\w+)": rf"{_LAYER}.self_attn.\2{{gen}}",
    r"\w+_expert\.norm": "language_model.model.norm{gen}",
    r"embed_tokens\.weight|markers": EMBEDDINGS,
    r"lm_head": "language_model.lm_head",
    r"vit\.(\w+_embedding)": rf"{_VIT}.embeddings.\1",
    r"vit\.layers\.(\d+)\.(\w+_proj)": rf"{_VIT}.encoder.layers.\1.self_attn.\2",
    r"vit\.layers": f"{_VIT}.encoder.layers",
    r"vit\.post_layernorm": f"{_VIT}.post_layernorm",
    r"vit\.connector": "connector",
    r"vit\.token_positions\.weight": "vit_pos_embed.pos_embed",
    r"latent_positions\.weight": "latent_pos_embed.pos_embed",
    r"time_mlp": "time_embedder.mlp",
    r"vae\.": "",
}


def sources(kind: type[TextModel | ImageModel], config: BagelConfig) -> Mapping[str, Shapes]:
    """Return the names and shapes of the stored tensors that are stacked to make each parameter.

    `markers` is the exception: it is two rows of its source.
    """
    with torch.device("meta"):
        parameters = kind(config).named_parameters()
    return {name: _sources(config.transformer, name, parameter) for name, parameter in parameters}


def _sources(config: TransformerConfig, name: str, parameter: nn.Parameter) -> Shapes:
    stored = _stored_name(name)
    if name == "markers":
        return {stored: (config.vocabulary, config.width)}
    if "qkv_proj" in name:
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        return {
            stored.replace("qkv", part): (count * config.head_size, *parameter.shape[1:])
            for part, count in heads.items()
        }
    if "gate_up_proj" in name:
        return {stored.replace("gate_up", part): (config.mlp_width, config.width) for part in ("gate", "up")}
    return {stored: tuple(parameter.shape)}


def _stored_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        if match := re.match(pattern, name):
            stored = match.expand(replacement) + name[match.end() :]
            return stored.format(gen="_moe_gen" if name.startswith("image_expert") else "")
    return name


def stored_shapes(config: BagelConfig) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of every tensor that a checkpoint of these sizes must hold."""
    stored = [*sources(TextModel, config).values(), *sources(ImageModel, config).values()]
    return {name: shape for parts in stored for name, shape in parts.items()}
