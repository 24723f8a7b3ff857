"""The sizes at which BAGEL sees a source image, and draws a picture."""

import math

from triton_omni.api.images import Size
from triton_omni.bagel.spec.config import LATENT_PATCH, BagelConfig

_LARGEST_AREA, _LARGEST_AREA_OF_A_QUESTION = 1_806_336, 2_007_040


def fit_for_vae(size: Size, config: BagelConfig) -> Size:
    return _fit(size, config.largest_side, config.largest_side / 2, config.latent_stride)


def fit_for_vit(size: Size, config: BagelConfig) -> Size:
    largest = config.vit.grid * config.vit.patch
    return _fit(size, largest, largest * 16 / 70, config.vit.patch)


def fit_for_benchmark_vit(size: Size, config: BagelConfig, *, draws: bool) -> Size:
    """The authors' benchmarks resize the file itself, where their demo resizes the VAE's input."""
    largest, area = (
        config.vit.grid * config.vit.patch,
        _LARGEST_AREA if draws else _LARGEST_AREA_OF_A_QUESTION,
    )
    return _fit(size, largest, largest * 27 / 70, config.vit.patch, area)


def fit_for_benchmark_output(size: Size, config: BagelConfig) -> Size:
    return _fit(size, config.largest_side, config.largest_side / 2, config.latent_stride, math.inf)


def size_to_draw(size: Size, config: BagelConfig) -> Size:
    """Return `size` if the model has it, or else the model's largest size of that shape."""
    largest, stride = config.largest_side, config.latent_stride
    if all(side <= largest and side % stride == 0 for side in size):
        return size
    return Size(*(max(round(side * largest / max(size) / stride), 1) * stride for side in size))


def latent_cells(size: Size, config: BagelConfig) -> Size:
    return Size(*(side // config.latent_stride * LATENT_PATCH for side in size))


def _fit(size: Size, largest: int, smallest: float, stride: int, most_area: float = _LARGEST_AREA) -> Size:
    def apply(size: Size, scale: float) -> Size:
        return Size(*(max(stride, round(round(side * scale) / stride) * stride) for side in size))

    size = apply(size, max(min(largest / max(size), 1.0), smallest / min(size)))
    if (area := size.width * size.height) > most_area:
        size = apply(size, most_area / area)  # no square root, to match the authors
    if max(size) > largest:
        size = apply(size, largest / max(size))
    return size
