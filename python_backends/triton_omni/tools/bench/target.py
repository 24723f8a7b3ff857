"""The model and the settings that are measured, and the requests that they get."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image

from triton_omni.api.result import Result
from triton_omni.bagel.loading.loader import choose_device
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.client import Client
from triton_omni.pipeline import Pipeline
from triton_omni.settings import Settings

PROMPT = "a red circle on a blue square"

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class BenchTarget:
    config: BagelConfig
    settings: Settings
    serve: Callable[[Settings], AbstractContextManager[Client]]
    repeats: int
    tokens: int  # in a chat's answer

    @property
    def side(self) -> int:
        return min(512, self.config.largest_side)

    @property
    def half_side(self) -> int:
        stride = self.config.latent_stride
        return max(self.side // 2 // stride, 1) * stride

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.settings.dtype)
        return dtype

    def device(self, stage: str) -> torch.device:
        own = self.settings.ar_device if stage == "ar" else next(iter(self.settings.dit_devices), None)
        return choose_device(own or self.settings.device)

    def source(self) -> Image.Image:
        pixels = np.random.default_rng(0).integers(256, size=(self.side, self.side, 3), dtype="u1")
        return Image.fromarray(pixels)


def best_seconds(repeats: int, *works: Callable[[], object]) -> list[float]:
    """Return the best time of each. They take turns, so that a slow period affects them all alike."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def at_once(*works: Callable[[], _Result]) -> list[_Result]:
    with ThreadPoolExecutor(len(works)) as threads:
        return list(threads.map(lambda work: work(), works))


def uncached(server: Client | Pipeline, text: str = PROMPT, **inputs: Any) -> Result:
    return server.generate(text, seed=0, cache_salt=secrets.token_hex(8), **inputs)


def draw(server: Client | Pipeline, side: int, steps: int, text: str = PROMPT, **inputs: Any) -> Result:
    return uncached(server, text, width=side, height=side, num_inference_steps=steps, **inputs)


def chat(server: Client, tokens: int) -> Result:
    return uncached(server, "hello", modality="text", max_tokens=tokens, ignore_eos=True)
