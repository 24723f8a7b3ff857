"""Pictures encoded ahead of training, since the VAE costs far more than the transformer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from PIL import Image
from torch import Tensor

from build_scripts.demo_training.autoencoder import encode_mean
from build_scripts.demo_training.pictures import as_pixels, draw_roughly
from triton_omni.api.images import Size
from triton_omni.bagel.model.vae import Vae
from triton_omni.tools.demo.shapes import COLORS, SHAPES, SIDE, Figure, draw

FULL = Size(SIDE, SIDE)
SMALLER = tuple(Size(w, h) for w in (32, 48, 64) for h in (32, 48, 64) if Size(w, h) != FULL)

# Sizes are for the full canvas. Wide ranges teach the model to draw beans and oblongs.
_DRAWN_SIZES, _DRAWN_OFFSET = (29, 35), 3
_SOURCE_SIZES = (17, 48)
_SMALLER_SHARE = 0.04  # Each smaller canvas gets this share of the pool.


@dataclass(frozen=True)
class Entry:
    figure: Figure
    latents: dict[str, Tensor]  # the figure in each colour


class LatentPool:
    """Holds `count` sources and a quarter as many drawings, each in every colour."""

    def __init__(self, vae: Vae, count: int, seed: int) -> None:
        random = Random(seed)
        self.drawings: dict[tuple[Size, str], list[Entry]] = {}
        self.sources: dict[tuple[Size, str], list[Entry]] = {}
        for canvas in (FULL, *SMALLER):
            each = int(count * (1 if canvas == FULL else _SMALLER_SHARE) / len(SHAPES))
            for shape in SHAPES:
                self.drawings[canvas, shape] = [
                    _encode(vae, _centred(random, canvas, shape), canvas, draw) for _ in range(each // 4 + 1)
                ]
                self.sources[canvas, shape] = [
                    _encode(vae, anywhere(random, canvas, shape), canvas, lambda f: draw_roughly(f, random))
                    for _ in range(each + 1)
                ]


def anywhere(random: Random, canvas: Size, shape: str) -> Figure:
    size = random.uniform(*_SOURCE_SIZES) * min(canvas) / SIDE
    x, y = (random.uniform(size / 2, side - size / 2) for side in canvas)
    return Figure(random.choice(list(COLORS)), shape, x, y, size)


def _centred(random: Random, canvas: Size, shape: str) -> Figure:
    scale = min(canvas) / SIDE
    x, y = (side / 2 + random.uniform(-_DRAWN_OFFSET, _DRAWN_OFFSET) * scale for side in canvas)
    return Figure(random.choice(list(COLORS)), shape, x, y, random.uniform(*_DRAWN_SIZES) * scale)


def _encode(vae: Vae, figure: Figure, canvas: Size, render: Callable[[Figure], Image.Image]) -> Entry:
    pictures = [render(replace(figure, color=color)).crop((0, 0, *canvas)) for color in COLORS]
    return Entry(figure, dict(zip(COLORS, encode_mean(vae, as_pixels(pictures)), strict=True)))
