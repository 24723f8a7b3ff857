"""Decodes the image files that people send to plain RGB, and encodes pictures."""

import base64
import binascii
import io
import re
import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.api.images import avif_crop, colour, formats, jpeg_ending
from triton_omni.api.request import ImageFormat

# Editors write XMP and colour profiles beyond Pillow's megabyte. Its limit on all text together still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)

LARGE_PIXELS = 64_000_000  # a picture with more pixels is shrunk before anything else is done to it

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Size(NamedTuple):
    width: int
    height: int

    def patches(self, stride: int) -> int:
        return (self.width // stride) * (self.height // stride)


def is_url(data: bytes) -> bool:
    """Whether `data` is a URL that a server may fetch."""
    return bool(re.match(rb"(?i)\s*https?://", data))


def unwrap(data: bytes, field: str) -> bytes:
    """Return the file in `data`, which is raw, base64 or a `data:` URL. A URL to fetch stays a URL."""
    if formats.readable(data):
        return data
    text = data.strip()
    if is_url(text):
        return text
    if scheme := re.match(rb"(?i)(?!data:)([a-z][a-z\d+:]{0,15})://", text):  # the rest may hold a secret
        advice = "the server fetches no URL but http and https; send the file itself"
        raise InvalidArgument(f"{field} is a URL of the scheme {quote(scheme[1].decode())}: {advice}")
    if text[:5].lower() == b"data:":
        text = text.partition(b",")[2]
        if b"%" in text:
            # Quoted-printable has the same escapes. urllib would need gigabytes for millions of them.
            text = binascii.a2b_qp(text.replace(b"=", b"%3D").replace(b"%", b"="))
    if not (formats.readable(text) or formats.refused(text)):
        text = text.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        with suppress(binascii.Error):
            text = base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    if not formats.readable(text):
        if name := formats.refused(data) or formats.refused(text):
            raise InvalidArgument(f"{field} is {name}: must be {formats.ALLOWED}")
        raise InvalidArgument(
            f"{field} is {quote(data)}: must be {formats.ALLOWED}, raw, in base64 or as a data: URL"
        )
    return text


def least_file_bytes(data: bytes) -> int:
    """Quickly find a lower bound on the length of `unwrap(data)`."""
    if formats.readable(data):
        return len(data)
    start = data.find(b",", 0, 256) + 1
    padding = sum(data.count(byte, start) for byte in (b" ", b"\t", b"\r", b"\n", b"=") if byte in data)
    escapes = data.count(b"%", start) if b"%" in data else 0
    return (len(data) - start - padding - 3 * escapes) * 3 // 4


def ends_properly(file: bytes) -> bool:
    """Check for a PNG's or JPEG's end marker. A truncated file lacks it, and so do a few valid ones."""
    ending = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9"}.get(formats.readable(file) or "", b"")
    return file.endswith(ending)


def draft(image: Image.Image, longest_side: int) -> None:
    """Have a large JPEG shrink while it is decoded, so that it is never in memory whole."""
    if image.format in ("JPEG", "MPO") and image.width * image.height > LARGE_PIXELS:
        factor = _shrink_factor(image, longest_side)
        image.draft(None, (image.width // factor, image.height // factor))


def decode(image: Image.Image, field: str, longest_side: int = 0) -> Image.Image:
    """Return the first frame, upright, in 8-bit sRGB, with transparency flattened on white.

    A large picture is shrunk, and less so if the caller needs a `longest_side` of thousands.
    """
    shown = load(image, field)
    profile = image.info.get("icc_profile") or colour.profile_from_codes(image, field)
    return upright(_flatten(colour.to_srgb(_shrink(_to_8_bits(shown), longest_side), profile)), image)


def load(image: Image.Image, field: str) -> Image.Image:
    """Decode `image`, and return the part of it that is shown."""
    box = avif_crop.read_box(image, field)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        _check_tiff(image, field)
    try:
        colour.read_codes(image)
        _add_missing_end(image)
        image.load()
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidArgument(f"{field} is damaged: {quote(str(error))}") from None
    return image.crop(box) if box else image


def shown_size(image: Image.Image, field: str) -> Size:
    """Return the size that `load` will give."""
    left, top, right, bottom = avif_crop.read_box(image, field) or (0, 0, *image.size)
    return Size(right - left, bottom - top)


def upright(pixels: Image.Image, image: Image.Image) -> Image.Image:
    """Turn `pixels`, which were made from `image`, as its EXIF says."""
    turn = _UPRIGHT.get(_orientation(image))
    return pixels if turn is None else pixels.transpose(turn)


def was_turned(image: Image.Image) -> bool:
    """Whether `decode(image)` has swapped the sides that the header gave."""
    return _orientation(image) in (5, 6, 7, 8)


def resize(image: Image.Image, size: Size) -> Image.Image:
    """Resize in two bicubic passes. Each pass rounds, so Pillow 13's order is used on every version."""
    rows_lost, columns_lost = image.height - size.height, image.width - size.width
    between = (
        (image.width, size.height) if rows_lost > max(2 * columns_lost, 0) else (size.width, image.height)
    )
    return image.resize(between, Image.Resampling.BICUBIC).resize(size, Image.Resampling.BICUBIC)


def encode(image: Image.Image, image_format: ImageFormat, quality: int = 95) -> bytes:
    # Higher PNG levels take three times as long for a tenth off the size.
    # After PNG's filters a photograph has few repeats to search for: runs alone are quicker, and no larger.
    options = {"compress_type": zlib.Z_RLE} if image_format == "png" else {"quality": quality}
    file = io.BytesIO()
    image.save(file, image_format, icc_profile=None, **options)
    return file.getvalue()


def open_header(file: bytes, field: str) -> ImageFile.ImageFile:
    name = formats.readable(file) or "PNG"
    try:
        return Image.open(io.BytesIO(file), formats=[name])
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InvalidArgument(
            f"{field} has over {most} pixels, more than max_image_pixels can allow"
        ) from None
    except MemoryError:
        raise
    except Exception:
        raise InvalidArgument(f"{field} is damaged: its {name} header cannot be read") from None


def _add_missing_end(image: Image.Image) -> None:
    if isinstance(image, JpegImagePlugin.JpegImageFile) and image.fp and image.tile:
        image.fp.seek(image.tile[0].offset)
        if whole := jpeg_ending.completed(image.fp.read(), image):
            vars(image)["load_read"] = io.BytesIO(whole).read  # `load` takes the file's bytes from this


def _check_tiff(image: TiffImagePlugin.TiffImageFile, field: str) -> None:
    """Refuse what Pillow would misread: it returns a raw file's thumbnail, and clips unusual samples."""
    tags, tag = image.tag_v2, ExifTags.Base
    if tag.DNGVersion in tags or (tags.get(tag.NewSubfileType) == 1 and tag.SubIFDs in tags):
        raise InvalidArgument(f"{field} is a camera's raw file: must be {formats.ALLOWED}")
    is_plain = tags.get(tag.BitsPerSample) == (16,) and tags.get(tag.PhotometricInterpretation) == 1
    if image.mode in ("I", "F") or (image.mode.startswith("I") and not is_plain):
        raise InvalidArgument(f"{field} is a TIFF file of measurements: save it with 8 or 16 unsigned bits")


def _shrink_factor(image: Image.Image, longest_side: int) -> int:
    return 4 if max(image.size) >= 4 * longest_side else 2


def _shrink(image: Image.Image, longest_side: int) -> Image.Image:
    if image.width * image.height <= LARGE_PIXELS:
        return image
    if image.mode not in ("L", "LA", "RGB", "RGBA", "CMYK") or "transparency" in image.info:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return image.reduce(_shrink_factor(image, longest_side))


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose EXIF is broken, as it is stored
        return 1


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour by itself, but would clip 16-bit grey to white."""
    clear = image.info.get("transparency")
    if isinstance(clear, tuple) and max(clear) > 255:
        image.info["transparency"] = tuple(level >> 8 for level in clear)
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if clear is not None:
        grey[levels == clear] = 255
    return Image.fromarray(grey)


def _flatten(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white
