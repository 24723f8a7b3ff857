"""Formats, colour profiles and large photos, as the capped process reads them."""

import base64
import io
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import pillow_heif
import psutil
import pytest
from PIL import Image, PngImagePlugin

from tests.support import profiles, small
from tests.support.image_forms import GREY, GREY_16, PALETTE, RGB, oriented, whitened, with_alpha
from tests.support.server import wait_until
from triton_omni import InvalidArgument
from triton_omni.api import images
from triton_omni.api.conversation import ImagePart
from triton_omni.api.images.sources import read_sources
from triton_omni.coordinator.image_decoder import ImageDecoder
from triton_omni.settings import Settings

pillow_heif.register_heif_opener()

NO_DEADLINE = SimpleNamespace(check=lambda _: None)
GREEN, GREEN_IN_P3 = (0, 200, 0), (90, 197, 58)
EXACT_JPEG = {"quality": 100, "keep_rgb": True}
EXACT_HEIF = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}


@pytest.fixture(scope="module")
def decoder():
    """Under the stack limit that Triton runs with, which a library's threads would otherwise take."""
    with closing(ImageDecoder(small.CONFIG, Settings(), remembers=False)) as decoder:
        soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_STACK, (1_200_000 << 10, hard))
        decoder.start()
        resource.setrlimit(resource.RLIMIT_STACK, (soft, hard))
        yield decoder


@pytest.fixture
def read(decoder):
    def read(source):
        file = ImagePart("it", images.unwrap(read_sources(source)[0], "it"))
        size, image = decoder.decode(NO_DEADLINE, file, b"")
        return size, np.asarray(image).astype(int)

    return read


def as_file(image, *given, **options):
    return small.as_file(image.copy(), *given, **options)  # saving leaves an encoder's options on an image


def plain(mode, colour, size=(64, 48)):
    return Image.new(mode, size, colour)


def turned(orientation=6):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


FORMS = {
    "GIF": (as_file(PALETTE, "GIF"), PALETTE),
    "animated GIF": (as_file(PALETTE, "GIF", save_all=True, append_images=[GREY.rotate(180)]), PALETTE),
    "GIF with a clear colour": (
        as_file(PALETTE, "GIF", transparency=3, optimize=False),
        whitened(PALETTE, np.asarray(PALETTE) == 3),
    ),
    "BMP": (as_file(RGB, "BMP"), RGB),
    "BMP in base64": (base64.b64encode(as_file(RGB, "BMP")), RGB),
    "TIFF": (as_file(RGB, "TIFF"), RGB),
    "BigTIFF": (as_file(RGB, "TIFF", big_tiff=True), RGB),
    "LZW TIFF with alpha": (as_file(with_alpha(RGB), "TIFF", compression="tiff_lzw"), whitened(RGB)),
    "16-bit TIFF": (as_file(GREY_16, "TIFF"), GREY),
    "TIFF of two pages": (as_file(RGB, "TIFF", save_all=True, append_images=[GREY.rotate(180)]), RGB),
    "turned TIFF": (oriented(6, "TIFF"), RGB),
    "turned LZW TIFF": (oriented(8, "TIFF", compression="tiff_lzw"), RGB),
    "AVIF": (as_file(GREY, "AVIF", quality=100), GREY),
    "turned AVIF": (as_file(GREY.rotate(90, expand=True), "AVIF", quality=100, exif=turned()), GREY),
    "HEIC": (as_file(RGB, "HEIF", **EXACT_HEIF), RGB),
    "turned HEIC": (as_file(RGB.rotate(90, expand=True), "HEIF", exif=turned(), **EXACT_HEIF), RGB),
    "HEIC in tiles": (
        as_file(RGB.resize((256, 192), 0), "HEIF", tile_size=64, **EXACT_HEIF),
        RGB.resize((256, 192), 0),
    ),
    "sRGB profile": (as_file(RGB, icc_profile=profiles.SRGB), RGB),
    "compact sRGB profile": (as_file(RGB, icc_profile=profiles.COMPACT_SRGB), RGB),
    "profile that is cut short": (as_file(RGB, icc_profile=profiles.DISPLAY_P3[:300]), RGB),
    "profile for other channels": (as_file(GREY, icc_profile=profiles.DISPLAY_P3), GREY),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_and_its_pillow_image_equal_the_clean_picture(read, form):
    file, clean = FORMS[form]
    expected = np.asarray(images.resize(clean.convert("RGB"), images.Size(64, 48)))
    for source in file, Image.open(io.BytesIO(images.unwrap(file, form))):
        size, pixels = read(source)
        assert size == clean.size
        assert np.array_equal(pixels, expected)


@pytest.mark.parametrize(
    ("image", "image_format", "profile", "expected"),
    [
        *[
            (plain("RGB", GREEN_IN_P3), name, profiles.DISPLAY_P3, GREEN)
            for name in ("PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF")
        ],
        (plain("RGB", GREEN_IN_P3).quantize(2), "PNG", profiles.DISPLAY_P3, GREEN),
        (plain("RGBA", (*GREEN_IN_P3, 128)), "PNG", profiles.DISPLAY_P3, (127, 227, 127)),
        (plain("L", 128), "PNG", profiles.LINEAR_GREY, (188, 188, 188)),
        (plain("LA", (128, 128)), "PNG", profiles.LINEAR_GREY, (221, 221, 221)),
        (plain("I;16", 128 * 257), "PNG", profiles.LINEAR_GREY, (188, 188, 188)),
        (plain("CMYK", (255, 0, 0, 0)), "JPEG", profiles.GREY_INKS, (119, 119, 119)),
        (plain("CMYK", (255, 0, 0, 0)), "TIFF", profiles.GREY_INKS, (119, 119, 119)),
    ],
    ids=lambda value: getattr(value, "mode", value if isinstance(value, str) else ""),
)
def test_colours_are_converted_by_the_profile(read, image, image_format, profile, expected):
    options = {"WEBP": {"lossless": True}, "HEIF": EXACT_HEIF}.get(image_format, EXACT_JPEG)
    file = as_file(image, image_format, icc_profile=profile, **options)
    _, pixels = read(file)
    assert np.abs(pixels - expected).max() <= 3
    assert np.array_equal(read(Image.open(io.BytesIO(file)))[1], pixels)


def coded(colour, image_format, primaries, curve, **options):
    image = plain("RGB", colour)
    if image_format == "PNG":
        (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([primaries, curve, 0, 1]))
        return as_file(image, pnginfo=chunks, **options)
    file = as_file(image, image_format, **({"quality": 100} if image_format == "AVIF" else EXACT_HEIF))
    at = file.index(b"colrnclx") + 8
    return file[:at] + struct.pack(">HH", primaries, curve) + file[at + 4 :]


@pytest.mark.parametrize("image_format", ["PNG", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("stored", "primaries", "curve", "expected"),
    [
        (GREEN_IN_P3, 12, 13, GREEN),
        ((169, 103, 69), 9, 14, (200, 90, 60)),  # by the matrix of BT.2087
        (GREEN_IN_P3, 1, 13, GREEN_IN_P3),
        (GREEN_IN_P3, 2, 2, GREEN_IN_P3),
    ],
)
def test_colours_are_converted_by_their_codes(read, image_format, stored, primaries, curve, expected):
    file = coded(stored, image_format, primaries, curve)
    _, pixels = read(file)
    assert np.abs(pixels - expected).max() <= 3
    with Image.open(io.BytesIO(file)) as image:
        for _ in "before it is loaded", "and after":
            assert np.array_equal(read(image)[1], pixels)


@pytest.mark.parametrize("image_format", ["PNG", "AVIF", "HEIF"])
def test_hdr_that_would_look_grey_is_refused(read, image_format):
    with pytest.raises(InvalidArgument, match="it is a PQ HDR picture"):
        read(coded(GREEN, image_format, 9, 16))


def test_a_profile_counts_before_the_codes(read):
    _, pixels = read(coded(GREEN_IN_P3, "PNG", 9, 16, icc_profile=profiles.DISPLAY_P3))
    assert np.abs(pixels - GREEN).max() <= 3


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (as_file(RGB, "PDF"), "PDF"),
        (base64.b64encode(as_file(RGB, "PDF")), "PDF"),
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', "SVG"),
        (b"data:image/svg+xml,%3Csvg/%3E", "SVG"),
        (b"<!DOCTYPE html><html><svg/>", "HTML"),
        (b"\xff\x0a\xfa\x7f", "JPEG XL"),
        (b"\0\0\0\x14ftypqt  \0\0\0\0qt  ", "video"),
        (b"II*\0\x10\0\0\0CR\x02\0", "camera's raw"),
        (as_file(RGB, "TIFF", tiffinfo={50706: b"\1\4\0\0"}), "camera's raw"),
        (as_file(GREY.convert("F"), "TIFF"), "TIFF file of measurements"),
        (as_file(GREY.convert("I"), "TIFF"), "TIFF file of measurements"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_refused_by_its_name(read, file, name):
    with pytest.raises(InvalidArgument, match=rf"it is an? [^:]*{name}[^\\]*$"):
        read(file)


@pytest.mark.parametrize("form", ["EPS", "ICO", "PPM", "JPEG2000", "TGA", "PCX", "DDS", "QOI"])
def test_pillows_other_formats_are_not_read(read, form):
    with pytest.raises(InvalidArgument, match="must be a PNG, JPEG or WebP file"):
        read(as_file(RGB, form))


@pytest.mark.parametrize("form", ["GIF", "BMP", "TIFF", "AVIF", "HEIC"])
@pytest.mark.parametrize("length", [40, 1000])
def test_a_file_that_is_cut_short_is_damaged(read, form, length):
    with pytest.raises(InvalidArgument, match="it is damaged"):
        read(FORMS[form][0][:length])


def photo(size, mode="RGB"):
    """Green, but for its top left quarter, which is black."""
    image = plain(mode, GREEN_IN_P3, size)
    image.paste(0, (0, 0, size[0] // 2, size[1] // 2))
    return image


def most_bytes_during(work, decoder):
    worker, done, seen = psutil.Process(decoder._worker[0].pid), threading.Event(), [0]

    def watch():
        while not done.wait(0.002):
            with suppress(psutil.Error):
                seen.extend(child.memory_info().rss for child in worker.children())

    (watcher := threading.Thread(target=watch)).start()
    try:
        return work(), max(seen)
    finally:
        done.set()
        watcher.join()


@pytest.mark.parametrize(
    ("size", "image_format", "most_bytes"),
    [((9248, 6936), "JPEG", 150e6), ((12_000, 9000), "JPEG", 180e6), ((9248, 6936), "TIFF", 450e6)],
)
def test_a_phones_photo_is_read_in_bounded_memory(read, decoder, size, image_format, most_bytes):
    options = {"TIFF": {"compression": "tiff_adobe_deflate"}, "JPEG": {"exif": turned(), **EXACT_JPEG}}[
        image_format
    ]
    file = small.as_file(photo(size), image_format, icc_profile=profiles.DISPLAY_P3, **options)
    (upright, pixels), used = most_bytes_during(lambda: read(file), decoder)
    if image_format == "JPEG":
        upright, pixels = upright[::-1], np.rot90(pixels)
    assert (upright, pixels.shape) == (size, (48, 64, 3))
    assert pixels[:20, :28].max() <= 3
    assert np.abs(pixels[28:] - GREEN).max() <= 3
    assert np.abs(pixels[:, 36:] - GREEN).max() <= 3
    assert used < most_bytes


def claiming(form, width, height):
    """A small file whose header gives another size."""
    file = as_file(plain("RGB", GREEN, (64, 64)), form)  # a smaller HEIF would be padded, and then cropped
    at, layout = {"GIF": (6, "<HH"), "BMP": (18, "<ii")}.get(form) or (file.index(b"ispe") + 8, ">II")
    return file[:at] + struct.pack(layout, width, height) + file[at + struct.calcsize(layout) :]


@pytest.mark.parametrize("form", ["GIF", "BMP", "AVIF", "HEIF"])
def test_too_many_pixels_are_refused_from_the_header(read, form):
    with pytest.raises(InvalidArgument, match=r"16000x16000.*max_image_pixels"):
        read(claiming(form, 16_000, 16_000))


def test_a_gif_of_endless_comments_is_refused_and_holds_up_no_other_file(read, decoder):
    # A fast core can read a quarter of these within the limit.
    endless = b"GIF89a\1\0\1\0\0\0\0!\xfe" + b"\1a" * 60_000_000
    worker = psutil.Process(decoder._worker[0].pid)
    wait_until(lambda: not worker.children())
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(read, endless)
        (child,) = wait_until(worker.children)
        child.suspend()  # so that the order does not depend on the machine's load
        try:
            assert read(FORMS["HEIC"][0])[0] == RGB.size
            assert not slow.done()
        finally:
            child.resume()
        with pytest.raises(InvalidArgument, match=r"too slow to read|needs more memory"):
            slow.result()


def test_only_a_picture_over_64_megapixels_is_shrunk_first_and_the_callers_is_left_alone():
    for size, expected in ((8000, 8000), (8000, 8000)), ((8004, 8000), (2001, 2000)):
        image = Image.open(io.BytesIO(as_file(plain("L", 7, size), "JPEG")))
        assert images.decode(image, "it").size == expected
        assert image.size == size


HOLDS_THE_LOCK = """
import re, socket, sys
from triton_omni.api import images
from triton_omni.coordinator import image_worker
from triton_omni.runtime.files import memory_file

images.open_header = lambda *_: re.match("(a+)+$", "a" * 99 + "b")  # a stand-in for such a decoder
image_worker._HEADER_S = 0.01
sys.setswitchinterval(99)
file = memory_file("file")
image_worker._Child(socket.socket(fileno=0), file.fileno(), "it").run()
"""


def test_a_decoder_that_keeps_the_interpreters_lock_is_ended_too():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ended = subprocess.run([sys.executable, "-c", HOLDS_THE_LOCK], stdin=theirs, timeout=60)
    assert ended.returncode == -signal.SIGPROF
