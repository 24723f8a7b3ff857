"""A CPU's kernels follow from its instruction set, which these tests pretend."""

import pytest
import torch

from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.linear import Linear, tuning
from triton_omni.bagel.linear.packed import (
    BlockedHalfLinear,
    HalfLinear,
    OneDnnLinear,
    PackedLinear,
    WidenedLinear,
)
from triton_omni.bagel.loading.loader import load
from triton_omni.bagel.model.models import ImageModel, TextModel

CPU = torch.device("cpu")
F32, BF16 = torch.float32, torch.bfloat16
ZEN_3, ICE_LAKE, ZEN_5 = {"avx2"}, {"avx2", "avx512"}, {"avx2", "avx512", "avx512_bf16"}


@pytest.fixture
def pretend(monkeypatch):
    def pretend(instructions, *broken):
        monkeypatch.setattr(tuning, "cpu_has", instructions.__contains__)
        monkeypatch.setattr(tuning, "_works", lambda take_over, *_: take_over.__self__ not in broken)
        monkeypatch.setattr(OneDnnLinear, "_pack", PackedLinear._pack)  # not every CPU can pack bfloat16

    return pretend


@pytest.mark.parametrize(
    ("instructions", "dtype", "for_text", "for_images"),
    [
        (ZEN_5, BF16, OneDnnLinear, OneDnnLinear),
        (ICE_LAKE, BF16, HalfLinear, WidenedLinear),
        (ZEN_3, BF16, HalfLinear, BlockedHalfLinear),
        (set(), BF16, HalfLinear, BlockedHalfLinear),
        (ICE_LAKE, F32, OneDnnLinear, OneDnnLinear),
    ],
)
def test_each_part_gets_the_kernel_for_its_cpu_and_its_tokens(
    pretend, small_checkpoint, instructions, dtype, for_text, for_images
):
    pretend(instructions)
    text, image = (load(kind, Checkpoint(small_checkpoint), CPU, dtype) for kind in (TextModel, ImageModel))

    def kinds(*parts):
        return {type(module) for part in parts for module in part.modules() if isinstance(module, Linear)}

    assert kinds(text, image.text_expert) == {for_text}
    assert kinds(image.image_expert, image.vit) == {for_images}


@pytest.mark.parametrize(
    ("broken", "kind"), [([OneDnnLinear], HalfLinear), ([OneDnnLinear, HalfLinear], PackedLinear)]
)
def test_a_kernel_that_does_not_work_gives_way_to_the_next(pretend, broken, kind):
    pretend(ZEN_5, *broken)
    tuning.tune(linear := Linear(64, 64, dtype=BF16))
    assert type(linear) is kind
