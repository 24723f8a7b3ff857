"""Masks in the forms that people save, and the picture that goes with one."""

import base64
import struct
import zlib
from contextlib import closing
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.support import small
from triton_omni import InvalidArgument
from triton_omni.api import images
from triton_omni.api.conversation import ImagePart, MaskPart
from triton_omni.api.images import Size
from triton_omni.coordinator.image_decoder import ImageDecoder
from triton_omni.coordinator.source_images import SourceImages
from triton_omni.settings import Settings

NO_DEADLINE = SimpleNamespace(check=lambda _: None)
SIZE = Size(37, 23)
RANDOM = np.random.default_rng(0)
PICTURE = Image.fromarray(RANDOM.integers(0, 256, (23, 37, 3), np.uint8))
MARKED = RANDOM.random((23, 37)) < 0.05
ALPHA = Image.fromarray(np.where(MARKED, 0, RANDOM.choice([1, 128, 255], MARKED.shape)).astype(np.uint8))
RGBA = Image.merge("RGBA", (*PICTURE.split(), ALPHA))
TURNED = Image.Exif()
TURNED[0x0112] = 6


@pytest.fixture(scope="module")
def masked():
    with closing(ImageDecoder(small.CONFIG, Settings(max_image_bytes="8MB"), remembers=False)) as decoder:

        def masked(mask, size=SIZE, source=None):
            files = [as_file(RGBA.rotate(180)), source or as_file(PICTURE)]
            parts = [ImagePart(f"images[{index}]", file) for index, file in enumerate(files)]
            sources = SourceImages([*parts, MaskPart("mask", mask)], (), decoder, NO_DEADLINE)
            picture = sources.masked(1, size, NO_DEADLINE)
            assert (picture.mode, picture.size) == ("RGBA", size)
            return np.asarray(picture)[..., :3], np.asarray(picture)[..., 3]

        yield masked


def as_file(image, *given, **options):
    return small.as_file(image.copy(), *given, **options)  # saving leaves an encoder's options on an image


def png(depth, colour_type, marked, kept, key=()):
    """Pillow writes few of PNG's forms. `marked` and `kept` are a pixel's samples."""
    rows = b""
    for row in MARKED:
        bits = "".join(f"{sample:0{depth}b}" for pixel in row for sample in (marked if pixel else kept))
        rows += b"\0" + np.packbits([int(bit) for bit in bits]).tobytes()
    chunks = [
        b"IHDR" + struct.pack(">IIBBxxx", *SIZE, depth, colour_type),
        *([b"tRNS" + struct.pack(f">{len(key)}H", *key)] if key else []),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_tiff(order, deflate):
    samples = np.where(MARKED[..., None], (9, 9, 9, 0), (9, 9, 9, 1)).astype(f"{order}u2").tobytes()
    strip = zlib.compress(samples) if deflate else samples
    tags = {256: 37, 257: 23, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: 4, 279: len(strip)}
    entries = (struct.pack(f"{order}HHIHxx", tag, 3, 1, value) for tag, value in {**tags, 338: 2}.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 9)
    return start + b"".join(entries) + bytes(4) + strip


def indexed():
    image = Image.fromarray(MARKED.astype(np.uint8))
    image.putpalette([0, 0, 0, 255, 255, 255])
    return image


FORMS = {
    "RGBA": as_file(RGBA),
    "base64": base64.b64encode(as_file(RGBA)),
    "data URL": b"data:image/png;base64," + base64.b64encode(as_file(RGBA)),
    "LA": as_file(RGBA.convert("LA")),
    "palette with a clear entry": as_file(indexed(), transparency=1),
    "palette with alphas": as_file(indexed(), transparency=b"\1\0"),
    "GIF": as_file(indexed(), "GIF", transparency=1),
    "WebP": as_file(RGBA, "WEBP"),
    "lossless WebP": as_file(RGBA, "WEBP", lossless=True),
    "TIFF": as_file(RGBA, "TIFF"),
    "AVIF": as_file(RGBA, "AVIF", quality=100),
    **{
        f"turned {name}": as_file(RGBA.rotate(90, expand=True), name, exif=TURNED.tobytes())
        for name in ("PNG", "WEBP", "TIFF")
    },
    **{f"{depth}-bit grey key": png(depth, 0, [1], [0], [1]) for depth in (1, 2, 4, 8, 16)},
    "black key": png(8, 0, [0], [1], [0]),
    "colour key": png(8, 2, [1, 2, 3], [1, 2, 4], [1, 2, 3]),
    "16-bit colour key": png(16, 2, [1, 2, 3], [1, 2, 4], [1, 2, 3]),
    "16-bit colour key in the high bytes": png(16, 2, [256, 2, 3], [512, 2, 3], [256, 2, 3]),
    **{f"16-bit LA, kept at {alpha}": png(16, 4, [9, 0], [9, alpha]) for alpha in (1, 256)},
    **{f"16-bit RGBA, kept at {alpha}": png(16, 6, [9, 9, 9, 0], [9, 9, 9, alpha]) for alpha in (1, 256)},
    **{f"16-bit TIFF {order}{deflate}": deep_tiff(order, deflate) for order in "<>" for deflate in (0, 1)},
}


@pytest.mark.parametrize("form", FORMS)
def test_alpha_0_is_marked_and_the_picture_is_untouched(masked, form):
    rgb, alpha = masked(FORMS[form])
    assert np.array_equal(alpha, np.where(MARKED, 0, 255))
    assert np.array_equal(rgb, PICTURE)


def overlaps(count, stored):
    """Whether each new pixel shares any length with each stored one."""
    starts, ends = ([Fraction((new + end) * stored, count) for new in range(count)] for end in (0, 1))
    return np.array(
        [[a < old + 1 and old < b for old in range(stored)] for a, b in zip(starts, ends, strict=True)]
    )


@pytest.mark.parametrize("size", [Size(16, 16), Size(74, 46), Size(100, 17), Size(19, 64)])
def test_a_resampled_pixel_is_marked_if_it_covers_a_marked_one(masked, size):
    rgb, alpha = masked(FORMS["RGBA"], size)
    expected = overlaps(size.height, SIZE.height) @ MARKED @ overlaps(size.width, SIZE.width).T
    assert np.array_equal(alpha, np.where(expected, 0, 255))
    assert np.array_equal(rgb, images.resize(PICTURE, size))


def test_the_largest_output_fits_the_limits_of_a_small_file(masked):
    _, alpha = masked(FORMS["RGBA"], Size(4096, 4096))
    assert np.array_equal(alpha[89::178, 55::111] == 0, MARKED)


def test_a_large_photo_keeps_its_detail_and_its_mask_a_single_pixel(masked):
    stripes = Image.fromarray(np.tile(np.array([0, 0, 255, 255], np.uint8), (8000, 2001)))
    mask = Image.new("1", stripes.size)
    mask.putpixel((8003, 0), 1)
    rgb, alpha = masked(as_file(mask, transparency=1), Size(4002, 16), as_file(stripes, "JPEG", quality=20))
    assert np.argwhere(alpha == 0).tolist() == [[0, 4001]]
    assert rgb[:, ::2].max() < 64 < 192 < rgb[:, 1::2].min()


def test_the_source_is_upright_and_flattened(masked):
    rgb, _ = masked(FORMS["RGBA"], source=FORMS["turned PNG"])
    opaque = np.asarray(ALPHA) == 255
    assert (rgb[MARKED] == 255).all()
    assert np.array_equal(rgb[opaque], np.asarray(PICTURE)[opaque])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (as_file(Image.fromarray(MARKED)), "has no alpha channel: alpha 0.*marks what to edit.*ambiguous"),
        (as_file(PICTURE, "JPEG"), "has no alpha channel"),
        (as_file(PICTURE.convert("RGBA")), "has no pixel to edit: alpha 0"),
        (png(16, 6, [0, 0, 0, 255], [0, 0, 0, 1]), "has no pixel to edit"),
        (as_file(RGBA, exif=TURNED.tobytes()), r"is 23x37: must be the size of images\[1\], which is 37x23"),
        (FORMS["RGBA"][:500], "is damaged"),
        (FORMS["RGBA"] + bytes(8_000_000), r"is \d+ bytes long: the limit, max_image_bytes"),
        (b"mask.png", "is b'mask.png': must be a PNG"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_mask_that_cannot_be_used_is_refused_by_name(masked, mask, message):
    with pytest.raises(InvalidArgument, match=f"^invalid_argument: mask {message}"):
        masked(mask)
