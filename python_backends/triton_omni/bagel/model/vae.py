"""FLUX.1's autoencoder. Module names are those in `ae.safetensors`."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from triton_omni.bagel.spec.config import VaeConfig

LATENT_SCALE, LATENT_SHIFT = 0.3611, 0.1159


class _GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        """PyTorch's CUDA kernel sums each group on one multiprocessor, and would take half the VAE's time."""
        if not x.is_cuda:
            return super().forward(x)
        variance, mean = torch.var_mean(
            x.unflatten(1, (self.num_groups, -1)), (2, 3, 4), correction=0, keepdim=True
        )
        weight, bias = (each.view(self.num_groups, -1, 1, 1) for each in (self.weight, self.bias))
        scale = ((variance.float() + self.eps).rsqrt() * weight).to(x.dtype)
        return torch.addcmul(torch.addcmul(bias, mean, scale, value=-1).flatten(1, 2), x, scale.flatten(1, 2))


def _norm(width: int) -> nn.GroupNorm:
    return _GroupNorm(32, width, eps=1e-6)


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(inputs), _conv(inputs, outputs)
        self.norm2, self.conv2 = _norm(outputs), _conv(outputs, outputs)
        self.nin_shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(functional.silu(self.norm1(x)))
        output: Tensor = self.nin_shortcut(x) + self.conv2(functional.silu(self.norm2(y)))
        return output


class _SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (conv(normed).flatten(2).mT[:, None].contiguous() for conv in (self.q, self.k, self.v))
        attended = functional.scaled_dot_product_attention(q, k, v)[:, 0].mT.unflatten(2, x.shape[2:])
        y: Tensor = x + self.proj_out(attended)
        return y


def _blocks(inputs: int, outputs: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(_Residual(*widths) for widths in pairwise([inputs] + [outputs] * count)))


def _middle(width: int) -> nn.Sequential:
    return _named(
        block_1=_Residual(width, width), attn_1=_SelfAttention(width), block_2=_Residual(width, width)
    )


def _encoder(config: VaeConfig) -> nn.Sequential:
    widths, levels = config.widths, nn.Sequential()
    for index, (inputs, width) in enumerate(pairwise([widths[0], *widths])):
        level = _named(block=_blocks(inputs, width, config.blocks))
        if index < len(widths) - 1:
            level.downsample = _named(pad=nn.ZeroPad2d((0, 1, 0, 1)), conv=nn.Conv2d(width, width, 3, 2))
        levels.append(level)
    return _named(
        conv_in=_conv(3, widths[0]),
        down=levels,
        mid=_middle(widths[-1]),
        norm_out=_norm(widths[-1]),
        silu=nn.SiLU(),
        conv_out=_conv(widths[-1], 2 * config.channels),
    )


def _decoder(config: VaeConfig) -> nn.Sequential:
    widths, levels = config.widths, nn.Sequential()
    for index in reversed(range(len(widths))):
        inputs, width = widths[min(index + 1, len(widths) - 1)], widths[index]
        level = _named(block=_blocks(inputs, width, config.blocks + 1))
        if index > 0:
            level.upsample = _named(grow=nn.Upsample(scale_factor=2), conv=_conv(width, width))
        levels.add_module(str(index), level)
    return _named(
        conv_in=_conv(config.channels, widths[-1]),
        mid=_middle(widths[-1]),
        up=levels,
        norm_out=_norm(widths[0]),
        silu=nn.SiLU(),
        conv_out=_conv(widths[0], 3),
    )


class Vae(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.encoder = _encoder(config)
        self.decoder = _decoder(config)

    def encode(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """Encode pixels in [-1, 1] as a float32 latent. `noise` has as many numbers as the latent."""
        mean, log_variance = self.encoder(self._as_input(pixels)).float().chunk(2, 1)
        sample = mean + torch.exp(log_variance / 2) * noise.reshape(mean.shape)
        latent: Tensor = LATENT_SCALE * (sample - LATENT_SHIFT)
        return latent

    def decode(self, latent: Tensor) -> Tensor:
        """Decode a latent to float32 pixels, nominally in [-1, 1]."""
        pixels: Tensor = self.decoder(self._as_input(latent / LATENT_SCALE + LATENT_SHIFT))
        return pixels.float()

    def _as_input(self, x: Tensor) -> Tensor:
        return x.to(next(self.parameters()).dtype).contiguous()
