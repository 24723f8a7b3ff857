"""Previews show the estimate of the finished picture, and change nothing."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.small import noise_image
from triton_omni.bagel.model.models import ImageModel
from triton_omni.bagel.spec.config import LATENT_PATCH
from triton_omni.tools.bench.models import BAGEL_7B


def draw(pipeline, **inputs):
    updates = []
    result = pipeline.generate("a cat", seed=3, return_latent=True, on_update=updates.append, **inputs)
    return result, [update for update in updates if update.event == "preview"]


def test_a_preview_is_the_picture_that_one_last_step_would_give(small_pipeline):
    halfway, (preview,) = draw(small_pipeline, num_inference_steps=3, previews=1)
    at_once, _ = draw(small_pipeline, num_inference_steps=2)
    assert np.abs(np.asarray(preview.image, int) - np.asarray(at_once.image)).max() <= 1
    assert np.abs(np.asarray(preview.image, int) - np.asarray(halfway.image)).max() > 10


@pytest.mark.parametrize("inputs", [{}, {"step_cache": 0.5}, {"images": [noise_image()]}])
def test_previews_leave_the_final_bytes_alone(small_pipeline, inputs):
    watched, previews = draw(small_pipeline, num_inference_steps=17, previews=3, **inputs)
    plain, none = draw(small_pipeline, num_inference_steps=17, **inputs)
    assert (watched.image_bytes, watched.latent.tobytes()) == (plain.image_bytes, plain.latent.tobytes())
    assert [(each.index, each.image.size) for each in previews] == [(n, plain.image.size) for n in range(3)]
    assert not none


@pytest.mark.parametrize(
    ("points", "previews", "steps"), [(13, 3, [3, 6, 9]), (13, 1, [6]), (3, 3, [1]), (2, 3, [])]
)
def test_previews_are_evenly_spaced_and_never_the_last_step(small_pipeline, points, previews, steps):
    _, shown = draw(small_pipeline, num_inference_steps=points, previews=previews, output_format="jpeg")
    assert [(each.step, each.image.format) for each in shown] == [(step, "JPEG") for step in steps]


def test_three_previews_cost_under_5_percent_of_the_largest_picture_by_count():
    """Against the least that a default picture does: the projections of one branch."""
    side = BAGEL_7B.latent_grid * LATENT_PATCH
    with torch.device("meta"), torch.no_grad():
        model = ImageModel(BAGEL_7B)
        with FlopCounterMode(display=False) as preview:
            assert model.vae.decode(torch.empty(1, BAGEL_7B.vae.channels, side, side)).shape[-1] == 1024
    weights = sum(each.numel() for each in model.image_expert.parameters() if each.dim() == 2)
    share = 3 * preview.get_total_flops() / (49 * 2 * weights * BAGEL_7B.latent_grid**2)
    assert share == pytest.approx(0.012, abs=0.001)
