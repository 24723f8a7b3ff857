"""Converts a picture to sRGB, which the model was trained on.

A file gives its colour space as an ICC profile, or as the codes of ITU-T H.273 (`nclx`, `cICP`).
"""

import io
import re
import struct
from contextlib import suppress
from itertools import product

import numpy as np
from PIL import Image, ImageCms
from PIL.AvifImagePlugin import AvifImageFile
from PIL.PngImagePlugin import PngImageFile

from triton_omni.api.errors import InvalidArgument

_LEVELS = (0, 8, 32, 64, 96, 128, 160, 192, 224, 255)
_ROUNDING = 2  # the many profiles that stand for sRGB differ by up to this many levels

# These are red, green and blue in XYZ, adapted to D50 as in ICC profiles. Other primaries are read as sRGB's.
_PRIMARIES = {
    9: ((0.67346, 0.27903, -0.00193), (0.16566, 0.67534, 0.02998), (0.12510, 0.04563, 0.79716)),  # BT.2020
    12: ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)),  # P3
}
# Other transfer curves are close to sRGB's or, like HLG, are designed to look right when shown as SDR.
_REFUSED_CURVES = {8: "linear", 16: "PQ"}
_KEY = "nclx_profile"  # where pillow-heif puts the codes


def read_codes(image: Image.Image) -> None:
    """Put a PNG's or AVIF's codes into `info`, which Pillow omits. Call it before `load` closes the file."""
    if not (isinstance(image, PngImageFile | AvifImageFile) and image.fp and image.tile):
        return
    image.fp.seek(0)
    if image.format == "PNG":
        if chunk := re.search(rb"\0\0\0\x04cICP(.)(.)", image.fp.read(image.tile[0][2]), re.DOTALL):
            image.info[_KEY] = {"color_primaries": ord(chunk[1]), "transfer_characteristics": ord(chunk[2])}
    else:
        import pillow_heif  # it reads the container that HEIC and AVIF share

        with suppress(KeyError, ValueError, SyntaxError, RuntimeError, EOFError):  # broken codes are ignored
            image.info[_KEY] = pillow_heif.open_heif(image.fp).info[_KEY]


def profile_from_codes(image: Image.Image, field: str) -> bytes | None:
    """Build an ICC profile from the codes in `info`. Return None if there are none, or they mean sRGB."""
    if not isinstance(codes := image.info.get(_KEY), dict):
        return None
    if curve := _REFUSED_CURVES.get(codes["transfer_characteristics"]):
        raise InvalidArgument(f"{field} is a {curve} HDR picture with no ICC profile: export it as SDR")
    if not (primaries := _PRIMARIES.get(codes["color_primaries"])):
        return None
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(number * 65536) for number in xyz))
    return bytes(profile)


def to_srgb(image: Image.Image, profile: object) -> Image.Image:
    """Return `image` unchanged if the profile is missing, broken, made for other channels, or sRGB."""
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
