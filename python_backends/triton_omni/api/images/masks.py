"""Reads which pixels a mask marks for editing: those whose alpha is exactly 0."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from triton_omni.api import images
from triton_omni.api.errors import InvalidArgument
from triton_omni.api.images import Size

_RULE = "alpha 0, which is fully transparent, marks what to edit"
# Pillow keeps the high byte of 16-bit samples. With these layouts, it keeps the low byte instead.
_LOW_BYTES = {
    "RGB;16B": "RGB;16L",
    "LA;16B": "RGBA",
    "RGBA;16B": "RGBA;16L",
    "RGBA;16L": "RGBA;16B",
    "RGBA;16N": "RGBA;16B",
}
_GREY_STEPS = {"L;2": 85, "L;4": 17}  # Pillow scales such samples to 8 bits, but not their colour key


def decode(image: ImageFile.ImageFile, file: bytes, field: str) -> Image.Image:
    """Return the upright mask in one bit a pixel, which is set where it is marked. `image` is not loaded."""
    args = image.tile[0].args if image.tile else ""
    layout = str(args[0] if isinstance(args, tuple) else args)
    shown = images.load(image, field)
    if not image.has_transparency_data:
        raise InvalidArgument(f"{field} has no alpha channel: {_RULE}; black and white would be ambiguous")
    key = image.info.get("transparency") if image.mode != "P" else None
    if layout in _LOW_BYTES:
        low = images.open_header(file, field)
        low_args = (_LOW_BYTES[layout], *args[1:]) if isinstance(args, tuple) else _LOW_BYTES[layout]
        low.tile = [tile._replace(args=low_args) for tile in low.tile]
        images.load(low, field)
        high_key, low_key = (None, None) if key is None else np.divmod(key, 256)
        marked = _clear(shown, high_key) & _clear(low, low_key)
    else:
        marked = _clear(shown, key * _GREY_STEPS.get(layout, 1) if isinstance(key, int) else key)
    if not marked.any():
        raise InvalidArgument(f"{field} has no pixel to edit: {_RULE}")
    return images.upright(Image.fromarray(marked), image)


def to_alpha(image: Image.Image, size: Size) -> Image.Image:
    """Return 0 for each pixel of `size` that covers any marked pixel, and 255 for the others."""
    marked = np.asarray(image)
    if image.height / size.height > image.width / size.width:  # this order needs the least memory
        marked = _resample_rows(_resample_rows(marked, size.height).T, size.width).T
    else:
        marked = _resample_rows(_resample_rows(marked.T, size.width).T, size.height)
    return Image.fromarray(~marked).convert("L")


def _clear(image: Image.Image, key: object) -> NDArray[np.bool_]:
    if key is None:
        alpha = (image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A")
        return np.equal(np.asarray(alpha), 0)
    levels = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
    return np.asarray((levels == np.asarray(key)).all(axis=2))


def _resample_rows(marked: NDArray[np.bool_], count: int) -> NDArray[np.bool_]:
    marked, rows = np.ascontiguousarray(marked), len(marked)
    covered = (marked[row * rows // count : -(-(row + 1) * rows // count)] for row in range(count))
    return np.stack([band.any(axis=0) for band in covered])
