"""A random BAGEL that draws at most 64x64, so that an edit takes milliseconds and not seconds."""

import io

import numpy as np
from PIL import Image

from triton_omni.bagel.spec.config import BagelConfig, TransformerConfig, VaeConfig, VitConfig

CONFIG = BagelConfig(
    transformer=TransformerConfig(
        layers=2,
        width=128,
        mlp_width=200,
        heads=4,
        kv_heads=2,
        head_size=32,
        vocabulary=384,
        context=4096,
        rope_theta=10_000.0,
        norm_eps=1e-6,
    ),
    vit=VitConfig(layers=1, width=32, mlp_width=48, heads=2, patch=14, grid=5),
    vae=VaeConfig(widths=(32, 32, 32, 32), blocks=1, channels=16),
    latent_grid=4,
)
TOKEN_BYTES = CONFIG.transformer.kv_bytes(1, 4)


def noise_image(seed=0, size=(64, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def mask(size, box):
    """A mask that marks `box`."""
    image = Image.new("RGBA", size, "black")
    image.paste((0, 0, 0, 0), box)
    return image


def as_file(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def edit(client, image):
    result = client.generate("make it red", [image], seed=1, num_inference_steps=2, return_latent=True)
    return result.image.size, result.latent.tobytes()
