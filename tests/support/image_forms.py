"""Each form in which people send a picture gives the result of its clean equivalent."""

import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from tests.support import reference
from tests.support.small import as_file, noise_image
from triton_omni import images
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.geometry import Size, fit_for_vae, fit_for_vit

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


def edit(client, image):
    result = client.generate("make it red", [image], seed=1, num_inference_steps=2, return_latent=True)
    return result.image.size, result.latent.tobytes()


@pytest.mark.parametrize("form", FORMS)
def test_a_form_equals_its_clean_equivalent(small_server, form):
    sent, clean = FORMS[form]
    clean_file = as_file(Image.fromarray(np.asarray(clean)))  # without any metadata
    assert edit(small_server.client, sent) == edit(small_server.client, clean_file)


@pytest.mark.parametrize("form", FORMS)
def test_no_wrapping_makes_a_file_seem_longer_than_it_is(form):
    sent = FORMS[form][0]
    length = len(images.unwrap(sent, form))
    assert 0.9 * length < images.least_file_bytes(sent) <= length


def test_one_pixel_of_the_source_changes_the_result(small_server):
    changed = RGB.copy()
    changed.putpixel((5, 5), (255, 255, 255))
    assert edit(small_server.client, as_file(changed)) != edit(small_server.client, PNG)


def test_python_callers_can_give_paths_and_pillow_images(small_pipeline, tmp_path):
    (path := tmp_path / "turned.png").write_bytes(oriented(6))
    with Image.open(path) as opened:
        for source in (path, str(path), opened, BASE64.decode()):
            assert edit(small_pipeline, source) == edit(small_pipeline, PNG)


@pytest.mark.parametrize("name", ["png", "jpeg", "webp"])
def test_output_formats(small_server, name):
    result = small_server.client.generate("a cat", output_format=name, height=32, num_inference_steps=2)
    assert (result.image.format, result.image.size) == (name.upper(), (64, 32))


@pytest.mark.parametrize(
    ("source", "for_vae", "for_vit"),
    [
        ((4032, 3024), (1024, 768), (980, 728)),
        ((100, 100), (512, 512), (518, 518)),
        ((1, 1), (512, 512), (518, 518)),
        ((3000, 300), (1024, 96), (980, 98)),
        ((1, 10_000), (16, 1024), (14, 980)),
    ],
)
def test_sizes(source, for_vae, for_vit):
    config = Checkpoint(reference.CHECKPOINT).config
    assert fit_for_vae(Size(*source), config) == for_vae
    assert fit_for_vit(Size(*for_vae), config) == for_vit


@pytest.mark.parametrize(
    ("size", "first_pass"),
    [((66, 46), (64, 46)), ((60, 39), (64, 39)), ((60, 40), (60, 48)), ((80, 60), (80, 48))],
)
def test_resizing_takes_its_passes_in_one_order_whatever_pillows_version(size, first_pass, monkeypatch):
    expected = RGB.resize(first_pass, Image.Resampling.BICUBIC).resize(size, Image.Resampling.BICUBIC)
    own = Image.Image.resize

    def as_before_13(image, to, resample):
        return own(own(image, (to[0], image.height), resample), to, resample)

    monkeypatch.setattr(Image.Image, "resize", as_before_13)
    assert images.resize(RGB, Size(*size)).tobytes() == expected.tobytes()
