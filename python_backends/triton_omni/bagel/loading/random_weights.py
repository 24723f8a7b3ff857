"""Checkpoints of any size with random weights, to measure and test with."""

import shutil
from pathlib import Path

import torch

from triton_omni.bagel.loading.writer import write_checkpoint
from triton_omni.bagel.model.models import ImageModel, TextModel
from triton_omni.bagel.spec.config import BagelConfig


def randomise(name: str, weight: torch.Tensor, generator: torch.Generator) -> None:
    """Scaled so that every layer keeps its input's size, and the result depends on all of them."""
    if weight.ndim > 1:
        centre, spread = 0.0, 1.0 if "embed_tokens" in name else (3 / weight[0].numel()) ** 0.5
    else:
        centre, spread = 0.0 if name.endswith("bias") else 1.0, 0.1
    weight.uniform_(centre - spread, centre + spread, generator=generator)


def write_random_checkpoint(folder: Path, config: BagelConfig, tokenizer: Path, seed: int = 0) -> None:
    with torch.device("meta"):
        text, image = TextModel(config).bfloat16(), ImageModel(config).bfloat16()
    image.text_expert = text.text_expert
    both = torch.nn.ModuleList([text, image]).to_empty(device="cpu").requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in both.named_parameters():
        randomise(name, parameter, generator)
    write_checkpoint(folder, text, image, torch.bfloat16)
    shutil.copyfile(tokenizer, folder / "tokenizer.json")
