"""Converts a picture to sRGB, which the model was trained on, by its ICC profile."""

import io
from itertools import product

import numpy as np
from PIL import Image, ImageCms

_LEVELS = (0, 8, 32, 64, 96, 128, 160, 192, 224, 255)
_ROUNDING = 2  # levels by which the many profiles that stand for sRGB differ


def to_srgb(image: Image.Image, profile: object) -> Image.Image:
    """`image` itself if the profile is missing, broken, for other channels than the picture's, or sRGB."""
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not isinstance(profile, bytes) or image.mode == "LAB":
        return image
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return image
    if mode != "CMYK" and _changes_nothing(transform, mode):
        return image
    alpha = None
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        alpha = image.getchannel("A")
    converted = transform.apply(image if image.mode == mode else image.convert(mode))
    if alpha:
        converted.putalpha(alpha)
    return converted


def _changes_nothing(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    probe = Image.fromarray(np.array([list(product(_LEVELS, repeat=3))], np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return bool(np.abs(change).max() <= _ROUNDING)
