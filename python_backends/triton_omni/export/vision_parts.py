"""The VAE encoder, the VAE decoder and the ViT, which can also run outside PyTorch, and their inputs."""

from dataclasses import dataclass

from triton_omni.bagel.spec.config import LATENT_PATCH, BagelConfig


@dataclass(frozen=True)
class VisionPart:
    """A module that takes one tensor, `[1, channels, height, width]`."""

    name: str  # of its files
    module: str  # its place in `ImageModel`
    channels: int
    step: int  # height and width are multiples of this
    largest: int  # and at most this
    pixels: int  # the picture's pixels for each unit of the input's height or width


def vision_parts(config: BagelConfig) -> tuple[VisionPart, VisionPart, VisionPart]:
    stride, side, vit = config.latent_stride, config.largest_side, config.vit
    shrink = stride // LATENT_PATCH
    return (
        VisionPart("vae_encoder", "vae.encoder", 3, stride, side, 1),
        VisionPart("vae_decoder", "vae.decoder", config.vae.channels, LATENT_PATCH, side // shrink, shrink),
        VisionPart("vit", "vit", 3, vit.patch, vit.grid * vit.patch, 1),
    )
