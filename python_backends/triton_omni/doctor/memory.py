"""The memory that a model will need, calculated from its sizes. No weight is read."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from triton_omni.bagel.config import BagelConfig
from triton_omni.bagel.loader import QUANTISED_PARTS
from triton_omni.bagel.models import ImageModel, TextModel
from triton_omni.dit.stage import HELD_TOKENS, STARTED_SPANS, resident_tokens
from triton_omni.doctor.findings import Finding, Verdict, amount
from triton_omni.settings import Settings

_BRANCHES = 3
_LIVE_VAE_TENSORS = 4  # a residual block's input, its norm, its activation and its result


@dataclass(frozen=True)
class Need:
    """One stage's bytes."""

    stage: str
    device: torch.device
    weights: int
    kv: int  # the AR stage's pool; the DiT stage's resident spans and one edit at the largest size
    activations: int
    more_under_load: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.activations


def kv_bytes(config: BagelConfig, settings: Settings, tokens: int) -> int:
    return math.prod(config.transformer.kv_shape(tokens)) * _item_bytes(settings)


def source_tokens(config: BagelConfig) -> int:
    """The VAE span and the ViT span of the largest source image, each between two markers."""
    return config.latent_grid**2 + config.vit.grid**2 + 4


def ar_need(config: BagelConfig, settings: Settings, device: torch.device) -> Need:
    with torch.device("meta"):
        weights = _weight_bytes(TextModel(config), settings, _item_bytes(settings))
    pool = kv_bytes(config, settings, settings.pool_tokens(config.transformer.context))
    # TensorRT-LLM takes a whole prompt in one step.
    step = config.transformer.context if settings.ar_engine != "pytorch" else settings.max_batch_tokens
    return Need("AR", device, weights, pool, _layer_bytes(config, settings, step))


def dit_need(config: BagelConfig, settings: Settings, device: torch.device) -> Need:
    vae_item = 4 if device.type == "cpu" else _item_bytes(settings)
    with torch.device("meta"):
        weights = _weight_bytes(ImageModel(config), settings, vae_item)

    patches = config.latent_grid**2
    edit = _BRANCHES * patches + (_BRANCHES - 1) * source_tokens(config)  # one branch lacks the source
    crowd = min(HELD_TOKENS, settings.max_image_requests * edit)
    decoding = _LIVE_VAE_TENSORS * max(config.vae.widths[:2]) * config.largest_side**2 * vae_item
    activations = max(decoding, _layer_bytes(config, settings, _BRANCHES * patches))
    # Resident spans fill up even if edits come one by one.
    kv = kv_bytes(config, settings, edit + resident_tokens(settings))
    # While it is copied, an image span holds the span before it or itself.
    copying = STARTED_SPANS * (max(patches, config.vit.grid**2) + 2)
    more = kv_bytes(config, settings, max(crowd - edit, 0) + copying)
    return Need("DiT", device, weights, kv, activations, more)


def judge(needs: list[Need], free: Mapping[torch.device, int]) -> Iterator[Finding]:
    """Only what is taken at start can be broken; the rest is an estimate, and depends on the requests."""
    for need in needs:
        shares = (
            f"weights {amount(need.weights)}, KV {amount(need.kv)}, activations {amount(need.activations)}"
        )
        yield Finding(f"{need.stage} stage", f"on {need.device}: {shares}")
    for device, room in free.items():
        here = [need for need in needs if need.device == device]
        at_start = sum(need.weights for need in here)
        if device.type == "cuda":  # on a CPU, the pool's pages are taken only as they are written
            at_start += sum(need.kv for need in here if need.stage == "AR")
        one = sum(need.total for need in here)
        loaded = one + sum(need.more_under_load for need in here)
        detail = f"about {amount(one)} for one edit and {amount(loaded)} under load; {amount(room)} is free"
        verdict = Verdict.BROKEN if at_start > room else Verdict.WARNING if loaded > room else Verdict.OK
        if verdict is not Verdict.OK:
            detail += "; place the stages with --ar-device and --dit-device, or lower --kv-cache-tokens"
        yield Finding(f"memory of {device}", detail, verdict)


def _weight_bytes(model: TextModel | ImageModel, settings: Settings, vae_item: int) -> int:
    def item(name: str, weight: torch.Tensor) -> int:
        if settings.quantize and name.startswith(QUANTISED_PARTS) and weight.ndim == 2:
            return 1
        return vae_item if name.startswith("vae.") else _item_bytes(settings)

    return sum(weight.numel() * item(name, weight) for name, weight in model.named_parameters())


def _item_bytes(settings: Settings) -> int:
    dtype: torch.dtype = getattr(torch, settings.dtype)
    return dtype.itemsize


def _layer_bytes(config: BagelConfig, settings: Settings, tokens: int) -> int:
    """Inside one MLP, where a layer holds the most."""
    return tokens * (2 * config.transformer.mlp_width + 4 * config.transformer.width) * _item_bytes(settings)
