"""Masks through `Pipeline`: the latent against a plain computation, and the pixels that are kept."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.integration.bagel.test_plain_pass import assert_close
from tests.integration.coordinator.test_history import image_part
from tests.support import small
from triton_omni import InvalidArgument

QUICK = {"seed": 5, "num_inference_steps": 3}


def assert_only_marked_pixels_changed(picture, source, mask):
    changed = (np.asarray(picture) != np.asarray(source)).any(-1)
    marked = np.asarray(mask.getchannel("A")) == 0
    assert not changed[~marked].any()
    assert changed[marked].mean() > 0.9


def test_each_update_puts_the_noised_source_outside_the_mask(small_pipeline, plain):
    source = small.noise_image(3, (64, 32))
    mask = small.mask(source.size, (23, 8, 41, 16))  # one pixel of the cells in columns 2 and 5
    inputs = {**QUICK, "timestep_shift": 1, "cfg_text_scale": 1, "return_latent": True}
    result = small_pipeline.generate("a hat", source, mask=mask, **inputs)

    def as_cells(rows):
        return rows.view(2, 4, 2, 2, 16).permute(4, 0, 2, 1, 3).reshape(16, 4, 8)

    def as_rows(cells):
        return cells.reshape(16, 2, 2, 4, 2).permute(1, 3, 2, 4, 0).reshape(8, 64)

    generator = torch.Generator().manual_seed(5)
    context = [*plain.source(source, generator), plain.text("a hat")]
    latent = noise = torch.randn(8, 64, generator=generator)
    pixels = torch.tensor(np.array(source)).permute(2, 0, 1)[None] / 127.5 - 1
    clean = plain.embedders.vae.encode(pixels, torch.zeros(1, 16, 4, 8))[0]
    for now, then in (1.0, 0.5), (0.5, 0.0):
        moved = as_cells(latent - plain.velocity(context, latent, 2, now) * (now - then))
        cells = (1 - then) * clean + then * as_cells(noise)
        cells[:, 1, 2:6] = moved[:, 1, 2:6]
        latent = as_rows(cells)
    assert_close(result.latent, latent)


@pytest.mark.parametrize(
    ("size", "drawn"), [((48, 32), (48, 32)), ((301, 203), (64, 48)), ((19, 40), (32, 64))]
)
def test_pixels_outside_the_mask_come_back_exactly(small_pipeline, size, drawn):
    source, mask, previews = small.noise_image(4, size), small.mask(size, (5, 7, 17, 30)), []
    result = small_pipeline.generate(
        "a hat", source, mask=mask, previews=1, on_update=previews.append, **QUICK
    )
    (preview,) = (update.image for update in previews if update.event == "preview")
    assert (result.image.size, tuple(result.info["drawn"].values())) == (size, drawn)
    assert_only_marked_pixels_changed(result.image, source, mask)
    assert_only_marked_pixels_changed(preview, source, mask)


def test_a_mask_that_marks_everything_gives_the_plain_edit(small_pipeline):
    source = small.noise_image(4, (64, 48))
    masked = small_pipeline.generate("a hat", source, mask=Image.new("LA", source.size), **QUICK)
    assert masked.image_bytes == small_pipeline.generate("a hat", source, **QUICK).image_bytes


def test_a_mask_is_for_the_last_turns_first_picture_or_else_the_latest(small_pipeline):
    pictures = [small.noise_image(seed, (32, 32)) for seed in range(4)]
    turns = json.dumps([{"role": "assistant", "content": [image_part(each)]} for each in pictures[:2]])
    mask = small.mask((32, 32), (0, 0, 9, 9))
    for sources, edited in (pictures[2:], 2), ([], 1):
        result = small_pipeline.generate("a hat", sources, messages=turns, mask=mask, **QUICK)
        assert_only_marked_pixels_changed(result.image, pictures[edited], mask)


def test_a_mask_may_be_a_file_or_a_path(small_pipeline, tmp_path):
    source, mask = small.noise_image(4, (32, 32)), small.mask((32, 32), (0, 0, 9, 9))
    mask.save(path := tmp_path / "mask.png")
    for given in path, str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes())):
        assert_only_marked_pixels_changed(
            small_pipeline.generate("a hat", source, mask=given, **QUICK).image, source, mask
        )


@pytest.mark.parametrize(
    ("size", "inputs", "message"),
    [
        (None, {}, "mask needs a picture to edit"),
        ((32, 32), {"modality": "text"}, "mask needs modality image, not text"),
        ((32, 32), {"modality": "interleaved"}, "mask needs modality image, not interleaved"),
        ((32, 32), {"mask": b""}, "mask is .*must be"),
        ((4100, 32), {}, "mask is for a picture of 4100x32: .* ask for another size"),
    ],
)
def test_a_mask_that_cannot_apply_is_refused(small_pipeline, size, inputs, message):
    sources = [small.noise_image(4, size)] if size else []
    with pytest.raises(InvalidArgument, match=message):
        small_pipeline.generate("a hat", sources, **{"mask": Image.new("LA", size or (32, 32)), **inputs})
