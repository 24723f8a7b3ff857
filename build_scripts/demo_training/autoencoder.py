"""Train the VAE. It learns to turn a rough picture, through a noisy latent, into the clean one."""

from functools import partial
from random import Random

import torch
from torch import Tensor, nn

from build_scripts.demo_training.loop import Phase, train
from build_scripts.demo_training.pictures import as_pixels, draw_roughly
from triton_omni.bagel.model.vae import LATENT_SCALE, LATENT_SHIFT, Vae
from triton_omni.bagel.spec.config import VaeConfig
from triton_omni.tools.demo.shapes import SIDE, draw, random_figure

_BATCH = 6
_SIZES = (17, 48)  # This is a little wider than the sizes that the demo promises to edit.
_HALF_SIZE_UNTIL = 0.7  # Edges are learnt as well on small pictures, at a quarter of the cost.
_LATENT_NOISE = 0.6  # Up to this much noise teaches the decoder to tolerate the transformer's errors.
_LOG_VARIANCE = -6.0
_CALIBRATION_BATCHES = 8


def train_vae(config: VaeConfig, phase: Phase) -> Vae:
    """Return a frozen VAE whose latents have a mean square of 1."""
    torch.manual_seed(phase.seed)
    vae = Vae(config)
    vae.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    train(vae, partial(_losses, vae), phase)
    vae.requires_grad_(False)
    _calibrate(vae, Random(phase.seed))
    return vae


def encode_mean(vae: Vae, pixels: Tensor) -> Tensor:
    mean: Tensor = vae.encoder(pixels).chunk(2, 1)[0]
    return LATENT_SCALE * (mean - LATENT_SHIFT)


def _batch(random: Random, side: int) -> tuple[Tensor, Tensor]:
    sizes = (_SIZES[0] * side / SIDE, _SIZES[1] * side / SIDE)
    figures = [random_figure(random, sizes, side) for _ in range(_BATCH)]
    rough = as_pixels([draw_roughly(figure, random, side) for figure in figures])
    return rough, as_pixels([draw(figure, side) for figure in figures])


def _losses(vae: Vae, progress: float, random: Random) -> dict[str, Tensor]:
    rough, clean = _batch(random, SIDE // 2 if progress < _HALF_SIZE_UNTIL else SIDE)
    latent = encode_mean(vae, rough)
    latent = latent / latent.square().mean().sqrt()  # Otherwise the encoder would outgrow the noise.
    noise = torch.randn(latent.shape) * torch.rand(len(latent), 1, 1, 1) * _LATENT_NOISE
    error = vae.decode(latent + noise) - clean
    return {"squared": error.square().mean(), "absolute": 0.2 * error.abs().mean()}


def _calibrate(vae: Vae, random: Random) -> None:
    """Fold the normalisation of `_losses` into the encoder, and fix the variance, which is not trained."""
    latents = torch.cat([encode_mean(vae, _batch(random, SIDE)[0]) for _ in range(_CALIBRATION_BATCHES)])
    gain = latents.square().mean().rsqrt()
    last = vae.encoder[-1]
    assert isinstance(last, nn.Conv2d) and last.bias is not None
    (mean_weight, variance_weight), (mean_bias, variance_bias) = last.weight.chunk(2), last.bias.chunk(2)
    mean_weight.mul_(gain)
    mean_bias.sub_(LATENT_SHIFT).mul_(gain).add_(LATENT_SHIFT)
    variance_weight.zero_()
    variance_bias.fill_(_LOG_VARIANCE)
