"""BAGEL-7B's sizes, random weights at its width, and random adapters."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save

from triton_omni.bagel import demo
from triton_omni.bagel.files.components import IMAGE_EXPERT, component_of
from triton_omni.bagel.loading.tensor_names import stored_shapes
from triton_omni.bagel.loading.writer import randomise, write_random_checkpoint
from triton_omni.bagel.spec.config import BagelConfig, Shapes, TransformerConfig, VaeConfig, VitConfig

BAGEL_7B = BagelConfig(
    transformer=TransformerConfig(
        layers=28,
        width=3584,
        mlp_width=18944,
        heads=28,
        kv_heads=4,
        head_size=128,
        vocabulary=152064,
        context=32768,
        rope_theta=1e6,
        norm_eps=1e-6,
    ),
    vit=VitConfig(layers=26, width=1152, mlp_width=4304, heads=16, patch=14, grid=70),
    vae=VaeConfig(widths=(128, 256, 512, 512), blocks=2, channels=16),
    latent_grid=64,
)


def write_wide_model(folder: Path, layers: int) -> None:
    """Write random weights at BAGEL-7B's width, with a small vocabulary, ViT and VAE, which are not timed."""
    config = BagelConfig(
        transformer=replace(BAGEL_7B.transformer, layers=layers, vocabulary=4096),
        vit=replace(BAGEL_7B.vit, layers=1, width=48, mlp_width=80, heads=2),
        vae=VaeConfig(widths=(32, 32, 64, 64), blocks=1, channels=16),
        latent_grid=32,
    )
    write_random_checkpoint(folder, config, demo.CHECKPOINT / "tokenizer.json")


def random_adapter(config: BagelConfig, rank: int, generator: torch.Generator) -> bytes:
    """Return a safetensors file in bfloat16 that changes every projection of the image expert."""
    factors = {}
    for name, shape in _adapter_shapes(config, rank).items():
        factor = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
        randomise(name, factor, generator)
        factors[name] = factor.cpu()
    return save(factors)


def adapter_parameters(config: BagelConfig, rank: int) -> int:
    return sum(map(math.prod, _adapter_shapes(config, rank).values()))


def _adapter_shapes(config: BagelConfig, rank: int) -> Shapes:
    return {
        f"{name.removesuffix('.weight')}.lora_{side}.weight": factor
        for name, shape in stored_shapes(config).items()
        if component_of(name) == IMAGE_EXPERT and len(shape) == 2
        for side, factor in (("A", (rank, shape[1])), ("B", (shape[0], rank)))
    }
