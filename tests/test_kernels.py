"""Each fast kernel against the plain formula."""

import copy

import pytest
import torch
from torch.nn import functional

from triton_omni.bagel import kernels


@pytest.fixture(params=["fastest", "without oneDNN"])
def tune(request, monkeypatch):
    if request.param != "fastest":
        monkeypatch.setattr(kernels, "_can_pack", lambda dtype: False)
    monkeypatch.setattr(kernels, "_WIDENED_ELEMENTS", 96 * 70)  # several slices, the last one short
    monkeypatch.setattr(kernels, "_scratch", type(kernels._scratch)())
    return kernels.tune


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(("shape", "separate_rows"), [((1,), False), ((3, 40), False), ((21,), True)])
@torch.no_grad()
def test_tuned_projections(tune, dtype, tolerance, shape, separate_rows):
    torch.manual_seed(0)
    linear = kernels.Linear(96, 200, dtype=dtype)
    x, other = torch.randn(*shape, 96).to(dtype), torch.randn(*shape, 200).to(dtype)
    exact = functional.linear(x.double(), linear.weight.double(), linear.bias.double())
    tune(tuned := copy.deepcopy(linear))
    for options, expected in [
        ({}, exact),
        ({"silu": True}, functional.silu(exact)),
        ({"times": other}, exact * other),
    ]:
        result = tuned(x, separate_rows=separate_rows, **options)
        assert result.dtype == dtype
        assert (result - expected).norm() / expected.norm() < tolerance


def test_a_chunks_mask_grows_only_in_step_with_the_context():
    mask = kernels.causal_mask(tokens=3, context=5, group=2, like=torch.empty(0))
    assert (mask == 0).tolist() == [[True] * seen + [False] * (5 - seen) for seen in (3, 4, 5)] * 2
