"""Adapters that the `peft` library writes and merges. BAGEL's modules are stand-ins with the same names."""

import json
import shutil

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

IMAGE_EXPERT = r".*(_proj_moe_gen|mlp_moe_gen\.\w+_proj)"
BOTH_EXPERTS = r".*language_model\..*(_proj|_proj_moe_gen|lm_head)"
_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Trained:
    """A LoRA on the module `wrapped` of `{"bagel": the checkpoint}`, with random factors."""

    def __init__(self, checkpoint, wrapped="bagel", targets=IMAGE_EXPERT, seed=0, fused=False, **config):
        self._checkpoint, self._root, self._fused = checkpoint, nn.Module(), {}
        tensors = load_file(checkpoint / "ema.safetensors")
        for name, tensor in (self._fuse(tensors) if fused else tensors).items():
            _place(self._root, f"bagel.{name}", tensor.float())
        config = LoraConfig(target_modules=targets, **{"r": 4, "lora_alpha": 8, **config})
        self._model = get_peft_model(self._root.get_submodule(wrapped), config)
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in sorted(self._model.named_parameters()):
            if ".lora_" in name:
                parameter.detach().normal_(0, 0.07, generator=generator)

    def save(self, folder):
        self._model.save_pretrained(folder, save_embedding_layers=False)
        return folder

    def save_whole(self, folder, **config):
        """As a trainer that saves the wrapped model's state, and a config only if its user writes one."""
        folder.mkdir()
        save_file(self._model.state_dict(), folder / "model.safetensors")
        if config:
            (folder / "adapter_config.json").write_text(json.dumps(config))
        return folder / "model.safetensors"

    def merge(self, folder):
        """Write the whole checkpoint as PEFT merges it. The adapter cannot be saved afterwards."""
        self._model.merge_and_unload()
        tensors = self._root.bagel.state_dict()
        for name, sizes in self._fused.items():
            parts = tensors.pop(name).split(list(sizes.values()))
            tensors |= {part: rows.clone() for part, rows in zip(sizes, parts, strict=True)}
        shutil.copytree(self._checkpoint, folder)
        save_file(tensors, folder / "ema.safetensors")
        return folder

    def _fuse(self, tensors):
        for whole, parts in _PARTS.items():
            for first in [name for name in tensors if parts[0] in name and "language_model" in name]:
                names = [first.replace(parts[0], part) for part in parts]
                self._fused[name := first.replace(parts[0], whole)] = {n: len(tensors[n]) for n in names}
                tensors[name] = torch.cat([tensors.pop(each) for each in names])
        return tensors


def _place(module, name, tensor):
    *path, attribute = name.split(".")
    for depth, word in enumerate(path, 1):
        if word not in module._modules:
            projects = depth == len(path) and ("_proj" in word or word in ("lm_head", "fc1", "llm2vae"))
            module.add_module(word, nn.Linear(1, 1, bias=False) if projects else nn.Module())
        module = module._modules[word]
    setattr(module, attribute, nn.Parameter(tensor))
    if isinstance(module, nn.Linear) and attribute == "weight":
        module.out_features, module.in_features = tensor.shape
