"""Each form in which people send a picture gives the result of its clean equivalent."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support import reference
from tests.support.image_forms import FORMS, RGB
from triton_omni.api import images
from triton_omni.api.images import Size
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.spec.geometry import fit_for_vae, fit_for_vit


@pytest.mark.parametrize("form", FORMS)
def test_no_wrapping_makes_a_file_seem_longer_than_it_is(form):
    sent = FORMS[form][0]
    length = len(images.unwrap(sent, form))
    assert 0.9 * length < images.least_file_bytes(sent) <= length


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


def test_the_quality_sets_a_lossy_files_size_and_error_and_png_ignores_it():
    for image_format in "jpeg", "webp":
        files = [images.encode(RGB, image_format, quality) for quality in (0, 50, 100)]
        errors = [np.abs(np.asarray(Image.open(io.BytesIO(file)), int) - RGB).mean() for file in files]
        assert len(files[0]) < len(files[1]) < len(files[2])
        assert errors[0] > errors[1] > errors[2]
    assert images.encode(RGB, "png", 0) == images.encode(RGB, "png")
