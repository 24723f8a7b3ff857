"""How much of a request's time the projections that no server can avoid would take at `linear`'s rate."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from triton_omni import demo
from triton_omni.bagel.config import BagelConfig, TransformerConfig, VaeConfig, VitConfig
from triton_omni.bagel.random_weights import write_random_checkpoint
from triton_omni.client import Client
from triton_omni.dit.guidance import branches_at, schedule
from triton_omni.jobs import Guidance

BAGEL_7B = TransformerConfig(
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
)

_PROMPT, _TIME_POINTS = "a red circle on a blue square", 7
_REQUESTS: dict[str, dict[str, Any]] = {
    "text to image": {},
    "with cfg_img_scale 1.5": {"cfg_img_scale": 1.5},  # a third branch, which equals the first
}


@dataclass(frozen=True)
class Measurement:
    request: str
    seconds: float
    shares: dict[str, float]  # by the dtype in which `linear` was timed


@dataclass(frozen=True)
class ShareBenchmark:
    transformer: TransformerConfig
    side: int = 512

    @property
    def tokens(self) -> int:
        return (self.side // 16) ** 2 + 2

    def write_model(self, folder: Path) -> None:
        """The transformer is what is measured, so the vocabulary, the ViT and the VAE are small."""
        config = BagelConfig(
            transformer=replace(self.transformer, vocabulary=4096),
            vit=VitConfig(layers=1, width=48, mlp_width=80, heads=2, patch=14, grid=16),
            vae=VaeConfig(widths=(32, 32, 64, 64), blocks=1, channels=16),
            latent_grid=self.side // 16,
        )
        write_random_checkpoint(folder, config, demo.CHECKPOINT / "tokenizer.json")

    def necessary_flops(self) -> int:
        config = self.transformer
        attention = 2 * (config.heads + config.kv_heads) * config.head_size
        weights = config.layers * config.width * (attention + 3 * config.mlp_width)
        guidance = Guidance(4.0, 1.0, (0.4, 1.0), "global", 0.0)
        passes = sum(len(branches_at(now, guidance)) for now in schedule(_TIME_POINTS, 3.0)[:-1])
        return 2 * weights * self.tokens * passes

    def linear_rate(self, device: torch.device, dtype: str) -> float:
        """FLOPS of plain `linear` on the widest projection: the best of what fits in five seconds."""
        x, weight = (
            torch.randn(rows, self.transformer.width, device=device).to(getattr(torch, dtype))
            for rows in (self.tokens, self.transformer.mlp_width)
        )
        times: list[float] = []
        while len(times) < 2 or (sum(times) < 5 and len(times) < 50):
            start = time.perf_counter()
            functional.linear(x, weight)[0, 0].item()  # waits for a GPU
            times.append(time.perf_counter() - start)
        return 2 * len(x) * weight.numel() / min(times)

    def measure(self, client: Client, rates: dict[str, float]) -> Iterator[Measurement]:
        common: dict[str, Any] = {"width": self.side, "height": self.side, "seed": 0}
        client.generate(_PROMPT, num_inference_steps=2, **common)  # builds the kernels for these shapes
        for name, inputs in _REQUESTS.items():
            start = time.perf_counter()
            client.generate(_PROMPT, num_inference_steps=_TIME_POINTS, **common, **inputs)
            seconds = time.perf_counter() - start
            shares = {dtype: self.necessary_flops() / rate / seconds for dtype, rate in rates.items()}
            yield Measurement(name, seconds, shares)
