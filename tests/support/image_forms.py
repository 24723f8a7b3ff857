"""One picture in the forms that people save it in, each with its clean equivalent."""

import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
from PIL import Image

from tests.support.small import as_file, noise_image

RGB = noise_image()
GREY, PALETTE, PNG = RGB.convert("L"), RGB.quantize(16), as_file(RGB)
HOLE = np.asarray(GREY) == GREY.getpixel((0, 0))
ALPHA = Image.fromarray(np.where(HOLE, 0, 255).astype(np.uint8))


def whitened(image, hole=HOLE):
    return Image.fromarray(np.where(hole[..., None], 255, np.asarray(image.convert("RGB"))).astype(np.uint8))


def with_alpha(image):
    image = image.copy()
    image.putalpha(ALPHA)
    return image


def lossy(image, image_format, **options):
    file = as_file(image, image_format, **options)
    return file, Image.open(io.BytesIO(file)).convert("RGB")


def oriented(orientation, image_format="PNG", **options):
    """Store RGB so that EXIF's `orientation` shows it upright."""
    pixels = np.asarray(RGB)
    stored = {
        2: pixels[:, ::-1],
        3: pixels[::-1, ::-1],
        4: pixels[::-1],
        5: pixels.swapaxes(0, 1),
        6: np.rot90(pixels),
        7: pixels[::-1, ::-1].swapaxes(0, 1),
        8: np.rot90(pixels, -1),
    }[orientation]
    exif = Image.Exif()
    exif[0x0112] = orientation
    return as_file(Image.fromarray(stored), image_format, exif=exif, **options)


def rgb_16_bits():
    """Pillow cannot write these."""
    rows = b"".join(b"\0" + row.tobytes() for row in (np.asarray(RGB).astype(int) * 257).astype(">u2"))
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *RGB.size, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    return PNG[:8] + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


GREY_16 = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
ROTATED_JPEG = oriented(6, "JPEG")
BASE64 = base64.b64encode(PNG)
FORMS = {
    "grey": (as_file(GREY), GREY.convert("RGB")),
    "one bit": (as_file(GREY.convert("1")), GREY.convert("1").convert("RGB")),
    "palette": (as_file(PALETTE), PALETTE.convert("RGB")),
    "palette with a clear colour": (
        as_file(PALETTE, transparency=3),
        whitened(PALETTE, np.asarray(PALETTE) == 3),
    ),
    "alpha": (as_file(with_alpha(RGB)), whitened(RGB)),
    "grey with alpha": (as_file(with_alpha(GREY)), whitened(GREY)),
    "16-bit grey": (as_file(GREY_16), GREY.convert("RGB")),
    "16-bit grey with a clear level": (
        as_file(GREY_16, transparency=GREY_16.getpixel((0, 0))),
        whitened(GREY),
    ),
    "16-bit colour": (rgb_16_bits(), RGB),
    "large colour profile": (as_file(RGB, icc_profile=bytes(3 << 20)), RGB),
    "animated": (as_file(RGB, save_all=True, append_images=[noise_image(9)]), RGB),
    "progressive JPEG": (as_file(RGB, "JPEG", progressive=True), lossy(RGB, "JPEG")[1]),
    "CMYK JPEG": lossy(RGB.convert("CMYK"), "JPEG"),
    "JPEG with broken EXIF": lossy(RGB, "JPEG", exif=b"Exif\0\0nonsense"),
    "rotated JPEG": (ROTATED_JPEG, Image.open(io.BytesIO(ROTATED_JPEG)).rotate(-90, expand=True)),
    "lossy WebP": lossy(RGB, "WEBP"),
    "WebP with alpha": (as_file(with_alpha(RGB), "WEBP", lossless=True), whitened(RGB)),
    "rotated WebP": (oriented(8, "WEBP", lossless=True), RGB),
    **{f"orientation {number}": (oriented(number), RGB) for number in range(2, 9)},
    "base64": (BASE64, RGB),
    "wrapped base64": (b" " + base64.encodebytes(PNG).replace(b"\n", b"\r\n"), RGB),
    "URL-safe base64 without padding": (base64.urlsafe_b64encode(PNG).rstrip(b"="), RGB),
    "data URL": (b"data:image/png;base64," + BASE64, RGB),
    "data URL that names the wrong type": (b"DATA:image/jpeg;charset=utf-8;base64," + BASE64, RGB),
    "percent-encoded data URL": (b"data:image/png;base64," + quote(BASE64).encode(), RGB),
}
