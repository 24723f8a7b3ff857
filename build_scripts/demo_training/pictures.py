"""Training pictures, as clean as the model should draw them and as rough as users send them."""

import io
from collections.abc import Sequence
from dataclasses import replace
from random import Random

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from triton_omni.tools.demo.shapes import COLORS, SIDE, Figure, paint, silhouette

_PURE_COLORS = {"red": (255, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 255), "yellow": (255, 255, 0)}


def draw_roughly(figure: Figure, random: Random, side: int = SIDE) -> Image.Image:
    """Draw with smooth, hard or resampled edges, sometimes off colour, and sometimes through JPEG."""
    rgb = _off_color(figure.color, random) if random.random() < 0.25 else COLORS[figure.color]
    edges = random.choice(("smooth", "hard", "resampled"))
    if edges == "resampled":
        large = replace(figure, x=4 * figure.x, y=4 * figure.y, size=4 * figure.size)
        picture = paint(silhouette(large, 4 * side, 1), rgb).resize((side, side), Image.Resampling.BICUBIC)
    else:
        picture = paint(silhouette(figure, side, 1) if edges == "hard" else silhouette(figure, side), rgb)
    if random.random() < 0.1:
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=random.randint(70, 95))
        return Image.open(file)
    return picture


def _off_color(color: str, random: Random) -> tuple[int, int, int]:
    purity = random.random()
    red, green, blue = (
        min(max(round(usual + purity * (pure - usual) + random.gauss(0, 15)), 0), 255)
        for usual, pure in zip(COLORS[color], _PURE_COLORS[color], strict=True)
    )
    return red, green, blue


def as_pixels(pictures: Sequence[Image.Image]) -> Tensor:
    """Return `[batch, 3, height, width]` in [-1, 1]."""
    return torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures])).movedim(3, 1) / 127.5 - 1
