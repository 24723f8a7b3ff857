"""`quantize`, through the whole pipeline."""

import pytest
import torch

from tests.support import reference
from triton_omni import Pipeline
from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.linear import Linear
from triton_omni.bagel.linear.quantised import Int7Linear, Int8Linear
from triton_omni.bagel.loading.loader import load
from triton_omni.bagel.model.models import TextModel
from triton_omni.pipeline.memory.needs import ar_need
from triton_omni.settings.planned import PlannedSettings
from triton_omni.tools.bench.models import BAGEL_7B


def test_int8_stays_near_the_authors_picture_and_says_what_it_is():
    with Pipeline(reference.CHECKPOINT, quantize="int8", device="cpu") as pipeline:
        results = [pipeline.generate(**reference.request("text_to_image")) for _ in range(2)]
    assert results[0].info["fingerprint"]["dtype"] == "bfloat16+int8"
    assert 0.016 < reference.latent_error("text_to_image", results[0].latent) < 0.08  # bfloat16's is below
    assert results[0].image_bytes == results[1].image_bytes


def test_only_the_transformers_layers_are_quantised(small_checkpoint):
    model = load(TextModel, Checkpoint(small_checkpoint), torch.device("cpu"), torch.bfloat16, "int8")
    linears = {name: module for name, module in model.named_modules() if isinstance(module, Linear)}
    whole = [name for name, linear in linears.items() if not isinstance(linear, Int7Linear | Int8Linear)]
    assert whole == ["lm_head"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quantize": "fp8"}, "quantize is fp8, but cpu is no GPU"),
        ({"quantize": "int4"}, "quantize"),
        ({"quantize": "int8", "ar_engine": "trtllm"}, "quantize is int8, but the export"),
    ],
)
def test_what_cannot_be_quantised_is_refused(small_checkpoint, settings, named):
    with pytest.raises(SetupError, match=named):
        Pipeline(small_checkpoint, device="cpu", **settings)


def test_the_memory_estimate_counts_a_byte_for_each_quantised_weight():
    whole, small = (ar_need(BAGEL_7B, PlannedSettings(quantize=q), "cpu").weights for q in (None, "int8"))
    scales = 4 * (3 * 3584 + 2 * 512 + 2 * 18944)
    assert whole - small == 28 * (3584 * (2 * 3584 + 2 * 512 + 3 * 18944) - scales)
