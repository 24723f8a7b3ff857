"""Pictures as people save them, through a server."""

import numpy as np
import pytest
from PIL import Image

from tests.support.image_forms import FORMS, PNG, RGB
from tests.support.small import as_file, edit


# tests/integration/coordinator/test_picture_files.py reads every form. Here a few of them cross Triton.
@pytest.mark.parametrize("form", list(FORMS)[::8])
def test_a_form_equals_its_clean_equivalent(small_server, form):
    sent, clean = FORMS[form]
    clean_file = as_file(Image.fromarray(np.asarray(clean)))  # without any metadata
    assert edit(small_server.client, sent) == edit(small_server.client, clean_file)


def test_one_pixel_of_the_source_changes_the_result(small_server):
    changed = RGB.copy()
    changed.putpixel((5, 5), (255, 255, 255))
    assert edit(small_server.client, as_file(changed)) != edit(small_server.client, PNG)


@pytest.mark.parametrize("name", ["png", "jpeg", "webp"])
def test_output_formats(small_server, name):
    result = small_server.client.generate("a cat", output_format=name, height=32, num_inference_steps=2)
    assert (result.image.format, result.image.size) == (name.upper(), (64, 32))
