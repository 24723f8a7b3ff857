"""Image files as people send them, to plain RGB and back."""

import base64
import binascii
import io
import re
import zlib
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from triton_omni.bagel.geometry import Size
from triton_omni.errors import InvalidArgument, quote
from triton_omni.request import ImageFormat

# Editors write XMP and colour profiles beyond Pillow's megabyte. Its limit on all text together still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)

_FORMATS = ("PNG", "JPEG", "WEBP")
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP", re.DOTALL)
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
# Higher PNG levels take three times as long for a tenth off the size.
# After PNG's filters a photograph has few repeats to search for: runs alone are quicker, and no larger.
_SAVE_OPTIONS = {"png": {"compress_type": zlib.Z_RLE}, "jpeg": {"quality": 95}, "webp": {"quality": 95}}


def unwrap(data: bytes, field: str) -> bytes:
    """The file in `data`, which is raw, base64 or a `data:` URL."""
    if _SIGNATURE.match(data):
        return data
    text = data.strip()
    if re.match(rb"(?i)(https?|file|ftp|s3)://", text):
        raise InvalidArgument(f"{field} is {quote(text)}: the server fetches no URL; send the file itself")
    if text[:5].lower() == b"data:":
        text = text.partition(b",")[2]
        if b"%" in text:
            text = unquote_to_bytes(text)
    if not _SIGNATURE.match(text):
        text = text.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        with suppress(binascii.Error):
            text = base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    if not _SIGNATURE.match(text):
        raise InvalidArgument(
            f"{field} is {quote(data)}: must be a PNG, JPEG or WebP file, raw, in base64 or as a data: URL"
        )
    return text


def least_file_bytes(data: bytes) -> int:
    """A quick lower bound on the length of `unwrap(data)`."""
    if _SIGNATURE.match(data):
        return len(data)
    start = data.find(b",", 0, 256) + 1
    padding = sum(data.count(byte, start) for byte in (b" ", b"\t", b"\r", b"\n", b"=") if byte in data)
    escapes = data.count(b"%", start) if b"%" in data else 0
    return (len(data) - start - padding - 3 * escapes) * 3 // 4


def read_size(file: bytes, field: str) -> Size:
    """The size in the file's header, before any EXIF rotation."""
    return Size(*_open(file, field).size)


def ends_properly(file: bytes) -> bool:
    """False for a file that is cut short, and for a few sound ones. A short WebP fails at its header."""
    return file.startswith(b"RIFF") or file.endswith((b"IEND\xaeB`\x82", b"\xff\xd9"))


def decode(file: bytes, field: str) -> Image.Image:
    """The first frame, upright, in 8-bit RGB, with transparency flattened on white."""
    image = _open(file, field)
    try:
        image.load()
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidArgument(f"{field} is damaged: {quote(str(error))}") from None
    return normalise(image)


def normalise(image: Image.Image) -> Image.Image:
    flat = _flatten(_to_8_bits(image))
    turn = _UPRIGHT.get(_orientation(image))
    return flat if turn is None else flat.transpose(turn)


def resize(image: Image.Image, size: Size) -> Image.Image:
    """Bicubic. Each pass rounds, and Pillow 13 changed which goes first. This is its order on all."""
    rows_lost, columns_lost = image.height - size.height, image.width - size.width
    between = (
        (image.width, size.height) if rows_lost > max(2 * columns_lost, 0) else (size.width, image.height)
    )
    return image.resize(between, Image.Resampling.BICUBIC).resize(size, Image.Resampling.BICUBIC)


def encode(image: Image.Image, image_format: ImageFormat) -> bytes:
    file = io.BytesIO()
    image.save(file, image_format, **_SAVE_OPTIONS[image_format])
    return file.getvalue()


def _open(file: bytes, field: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(file), formats=_FORMATS)
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InvalidArgument(
            f"{field} has over {most} pixels, more than max_image_pixels can allow"
        ) from None
    except Exception:
        raise InvalidArgument(f"{field} is damaged: its PNG, JPEG or WebP header cannot be read") from None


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
