"""Writes a checkpoint folder in BAGEL's format, from trained models or with random weights."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from triton_omni.bagel.loading.tensor_names import sources
from triton_omni.bagel.model.models import ImageModel, TextModel
from triton_omni.bagel.spec.config import BagelConfig


def write_checkpoint(folder: Path, text: TextModel, image: ImageModel, dtype: torch.dtype) -> None:
    """Write all but `tokenizer.json`. The text expert and the markers are taken from `text`."""
    files: dict[str, dict[str, Tensor]] = {"ema": {}, "ae": {}}
    for model in (image, text):
        for name, parts in sources(type(model), model.config).items():
            if name == "markers":
                continue
            values = model.get_parameter(name).detach().split([shape[0] for shape in parts.values()])
            for stored, value in zip(parts, values, strict=True):
                copy = value.to(dtype, copy=True, memory_format=torch.contiguous_format)
                files["ae" if name.startswith("vae.") else "ema"][stored] = copy

    folder.mkdir(parents=True, exist_ok=True)
    for stem, tensors in files.items():
        save_file(tensors, folder / f"{stem}.safetensors")
        (folder / f"{stem}.safetensors").chmod(0o644)  # the library leaves it readable by its owner alone
    write_configs(folder, text.config)


def write_configs(folder: Path, config: BagelConfig) -> None:
    transformer, vit = config.transformer, config.vit
    configs = {
        "llm_config.json": {"model_type": "qwen2", **transformer.as_json()},
        "vit_config.json": {
            "model_type": "siglip_vision_model",
            "num_hidden_layers": vit.layers + 1,  # readers drop the last
            "hidden_size": vit.width,
            "intermediate_size": vit.mlp_width,
            "num_attention_heads": vit.heads,
            "patch_size": vit.patch,
            "image_size": vit.grid * vit.patch,
        },
    }
    for name, values in configs.items():
        (folder / name).write_text(json.dumps(values, indent=1) + "\n")


def randomise(name: str, weight: torch.Tensor, generator: torch.Generator) -> None:
    """Fill `weight` so that a layer keeps the magnitude of its input, and every layer affects the result."""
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
