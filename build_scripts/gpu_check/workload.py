"""The model and the requests that are timed: BAGEL-7B's on a GPU, and small ones on a CPU."""

import gc
import itertools
import random
import secrets
import string
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from build_scripts.gpu_check.random_model import RandomPipeline
from triton_omni import Client, Pipeline, Result
from triton_omni.bagel.linear.tuning import has_fp8
from triton_omni.bagel.loading.loader import choose_device
from triton_omni.bagel.spec.config import BagelConfig, TransformerConfig, VaeConfig, VitConfig
from triton_omni.tools.bench.limits import projection_flops
from triton_omni.tools.bench.models import BAGEL_7B

Model = Pipeline | Client

_SMALL = BagelConfig(
    TransformerConfig(1, 128, 192, 4, 2, 32, vocabulary=512, context=512, rope_theta=1e6, norm_eps=1e-6),
    VitConfig(layers=1, width=32, mlp_width=48, heads=2, patch=14, grid=5),
    VaeConfig(widths=(32, 32, 32, 32), blocks=1, channels=16),
    latent_grid=4,
)
_BESIDE_LAYERS_BYTES = 10e9  # for the embeddings, the ViT, the VAE and activations
_KV_BYTES_A_LAYER = 0.45e9  # for the pool and the copies
_LAYERS_IF_SLOWER = 6  # This applies to cards that are slower than Hopper and Blackwell's data-centre ones.


@dataclass(frozen=True)
class Workload:
    config: BagelConfig
    device: torch.device
    long_steps: int = 50
    short_steps: int = 20
    clients: int = 16
    tokens: int = 384  # in an answer
    repeats: int = 3
    _prompt_lengths: Iterator[int] = field(default_factory=lambda: itertools.count(24), init=False)

    @classmethod
    def of_this_host(cls) -> "Workload":
        """Give a GPU as many of BAGEL-7B's layers as fit its memory and the check's time."""
        device, whole = choose_device(None), BAGEL_7B.transformer
        if device.type == "cpu":
            return cls(_SMALL, device, long_steps=3, short_steps=2, clients=2, tokens=12, repeats=1)
        layer_bytes = 2 * projection_flops(whole) / whole.layers + _KV_BYTES_A_LAYER  # two bfloat16 experts
        room = torch.cuda.get_device_properties(device).total_memory - _BESIDE_LAYERS_BYTES
        most = whole.layers if torch.cuda.get_device_capability(device)[0] in (9, 10) else _LAYERS_IF_SLOWER
        layers = min(max(int(room / layer_bytes), 1), most)
        return cls(replace(BAGEL_7B, transformer=replace(whole, layers=layers)), device)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.on_gpu else "cpu, in Triton's interpreter"

    @property
    def side(self) -> int:
        return self.config.largest_side

    @property
    def pool_tokens(self) -> int:
        """The KV pool has room for every client's question about a picture."""
        return self.clients * (self.config.vit.grid**2 + self.tokens + 256)

    def can_quantize(self, quantize: str | None) -> bool:
        return quantize != "fp8" or has_fp8(self.device)

    def start(self, **settings: object) -> Pipeline:
        gc.collect()  # This frees the last pipeline's weights.
        # A plan that chose to offload would change what is timed.
        settings = {"offload": False, "kv_cache_tokens": self.pool_tokens, **settings}
        return RandomPipeline(self.config, self.device, **settings)

    def with_first_prompts(self) -> "Workload":
        """Return a copy whose prompts start again, for a process that has not seen them."""
        return replace(self)

    def prompt(self) -> str:
        """Return a prompt of a new length, as a library may prepare something for each shape."""
        length = next(self._prompt_lengths)
        return "".join(random.Random(length).choices(string.ascii_letters, k=length))

    def picture(self, side: int) -> Image.Image:
        """Return a new picture that is smooth like a photograph, as noise would time the PNG codec."""
        colours = np.random.default_rng().integers(256, size=(16, 16, 3), dtype="u1")
        return Image.fromarray(colours).resize((side, side), Image.Resampling.BICUBIC)

    def draw(self, model: Model, side: int, steps: int, text: str = "", **inputs: Any) -> Result:
        inputs = {"seed": 0, "cache_salt": secrets.token_hex(8), **inputs}
        text = text or self.prompt()
        return model.generate(text, width=side, height=side, num_inference_steps=steps, **inputs)

    def ask(self, model: Model, text: str = "", **inputs: Any) -> Result:
        inputs = {"max_tokens": self.tokens, "ignore_eos": True, **inputs}
        return model.generate(text or self.prompt(), modality="text", **inputs)
