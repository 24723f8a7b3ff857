"""Each fast kernel against the plain formula."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from triton_omni.api.errors import SetupError
from triton_omni.bagel.layers import attention
from triton_omni.bagel.linear import Linear, packed, scaled, tuning
from triton_omni.bagel.linear.packed import (
    BlockedHalfLinear,
    HalfLinear,
    OneDnnLinear,
    PackedLinear,
    WidenedLinear,
)
from triton_omni.bagel.linear.quantised import Fp8Linear, Int7Linear, Int8Linear
from triton_omni.bagel.model import transformer
from triton_omni.bagel.spec.config import TransformerConfig

CPU = torch.device("cpu")
F32, BF16 = torch.float32, torch.bfloat16
KINDS = [
    (None, F32, 1e-6),
    (None, BF16, 1e-2),
    (OneDnnLinear, F32, 1e-6),
    (OneDnnLinear, BF16, 1e-2),
    (PackedLinear, F32, 1e-6),
    (HalfLinear, BF16, 1e-2),
    (WidenedLinear, BF16, 2e-3),
    (Int8Linear, BF16, 0.015),
    (Int7Linear, BF16, 0.025),
    (Fp8Linear, BF16, 0.06),
]


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(result, expected):
    return float((result.cpu() - expected).norm() / expected.norm())


def as_kind(linear, kind, device=CPU):
    tuned = copy.deepcopy(linear).to(device)
    if kind is OneDnnLinear and linear.weight.dtype == BF16 and not tuning._works(kind.take_over, CPU, BF16):
        pytest.skip("oneDNN cannot pack bfloat16 on this CPU")
    if kind:
        kind.take_over(tuned)
    return tuned


@pytest.mark.parametrize(("kind", "dtype", "tolerance"), KINDS)
@pytest.mark.parametrize(("shape", "separate_rows"), [((1,), False), ((3, 700), False), ((21,), True)])
def test_projections(kind, dtype, tolerance, shape, separate_rows):
    linear = Linear(96, 208, dtype=dtype)
    x = torch.randn(*shape, 96).to(dtype)
    exact = functional.linear(x.double(), linear.weight.double(), linear.bias.double())
    result = as_kind(linear, kind)(x, separate_rows=separate_rows)
    assert result.dtype == dtype
    assert error(result, exact) < tolerance


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("tokens", "kind"), [("text", HalfLinear), ("image", BlockedHalfLinear)])
def test_fbgemm_takes_a_wide_projection_in_blocks_unless_it_decodes(tokens, kind, bias, monkeypatch):
    monkeypatch.setattr(tuning, "cpu_has", lambda instructions: False)
    linear, x = Linear(32, 20_000, bias=bias, dtype=BF16), torch.randn(5, 32).to(BF16)
    tuning.tune(tuned := copy.deepcopy(linear), None, tokens)
    assert type(tuned) is kind
    assert error(tuned(x), linear.double()(x.double())) < 2e-3


def test_a_weight_is_held_once_and_widened_a_block_at_a_time():
    linear, x = Linear(64, 1300, dtype=BF16), torch.randn(5, 64).to(BF16)
    tuned = as_kind(linear, WidenedLinear)

    def in_a_new_thread():
        with torch.inference_mode():
            tuned(x)
        buffer = packed._own.buffer
        with torch.no_grad():
            return tuned(x), buffer, packed._own.buffer

    tuned(x)
    with ThreadPoolExecutor(1) as thread:
        result, first, second = thread.submit(in_a_new_thread).result()
    assert error(result, linear.double()(x.double())) < 2e-3
    assert first is second is not packed._own.buffer
    assert len(first) == 512 * 64
    held = [each for each in (*vars(tuned).values(), *tuned.parameters()) if torch.is_tensor(each)]
    assert sum(each.nbytes for each in held) == 2 * (64 + 1) * 1300


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("quantize", "tolerance"), [("int8", 0.015), ("fp8", 0.06)])
@pytest.mark.parametrize("rows", [1, 17, 300])
def test_quantised_projections_on_a_gpu(quantize, tolerance, rows):
    if quantize == "fp8" and not tuning.has_fp8(torch.device("cuda")):
        pytest.skip("this GPU has no fp8")
    linear, x = Linear(512, 1024, dtype=BF16), torch.randn(rows, 512).to(BF16)
    tuning.tune(tuned := copy.deepcopy(linear).cuda(), quantize)
    assert error(tuned(x.cuda()), linear.double()(x.double())) < tolerance


@pytest.mark.parametrize("kind", [Int8Linear, Int7Linear])
def test_one_huge_feature_does_not_drown_the_others(kind):
    linear, x = Linear(1024, 64, bias=False), torch.randn(8, 1024)
    linear.weight[:, 5], x[:, 5] = 0, 200  # the result is all in the others
    assert error(as_kind(linear, kind)(x), linear(x)) < 0.15  # 0.4 without the rotation


@pytest.mark.parametrize("kind", [Int8Linear, Int7Linear])
def test_the_largest_products_do_not_saturate_and_zeros_stay_zero(kind):
    linear, x = Linear(64, 32, bias=False), torch.zeros(2, 64)
    linear.weight.zero_()
    linear.weight[1:, 0], x[0, 0] = 1, 1  # rotated, every number is the largest
    torch.testing.assert_close(as_kind(linear, kind)(x), linear(x))


@pytest.mark.parametrize("scale", [1e-7, 1, 1e6])
def test_weights_beyond_float16s_range_keep_their_digits(scale):
    linear, x = Linear(64, 64, bias=False, dtype=BF16), torch.randn(20, 64).to(BF16)
    exact = functional.linear(x.double(), linear.weight.mul_(scale).double())
    tuning.tune(linear)
    assert error(linear(x), exact) < 4e-3


def test_a_kernel_that_is_wrong_or_gone_is_not_used(monkeypatch):
    class Wrong(OneDnnLinear):
        def _multiply(self, x):
            return super()._multiply(x) - self.bias

    class Gone(OneDnnLinear):
        def _pack(self, weight):
            torch.ops.quantized.no_such_operator(weight)

    monkeypatch.setattr(tuning, "_candidates", lambda *_: [Wrong, Gone])
    tuning.tune(linear := Linear(64, 64))
    assert type(linear) is Linear
    with pytest.raises(SetupError, match="quantize is int8, but cpu cannot"):
        tuning.tune(linear, "int8")


def test_a_lone_row_is_padded_only_as_far_as_its_kernel_needs():
    class OtherOrderBelowFour(Linear):
        def _multiply(self, x):
            self.rows = len(x)
            parts = zip(*(y.float().chunk(3 if len(x) < 4 else 1, -1) for y in (x, self.weight)), strict=True)
            wide = [functional.pad(rows, (0, 0, 0, 16 - len(x))) @ weight.T for rows, weight in parts]
            return sum(wide)[: len(x)].to(x.dtype)

    linear = OtherOrderBelowFour(1024, 1024, dtype=BF16)
    linear(torch.randn(1, 1024).to(BF16), separate_rows=True)
    assert linear.rows == 4


@pytest.mark.parametrize("rows", [700, 1000])
def test_a_long_span_is_finished_in_pieces_with_the_same_result(rows, monkeypatch):
    expert = transformer.Expert(TransformerConfig(1, 32, 48, 2, 1, 16, 8, 8, 1e4, 1e-6))
    hidden, attended = torch.randn(2, rows, 32)
    group = transformer.TokenGroup(expert, hidden, None, None)
    in_pieces, nothing = expert.layer(0).finish(hidden, attended, group, 0)
    monkeypatch.setattr(Linear, "most_rows", lambda *_: None)
    whole, update = expert.layer(0).finish(hidden, attended, group, 0)
    assert nothing is None
    torch.testing.assert_close(in_pieces, whole + scaled(update))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_attention_in_blocks(batch, monkeypatch):
    queries, (keys, values) = torch.randn(*batch, 70, 6, 16), torch.randn(2, *batch, 2, 90, 16)
    fused = attention.attend(queries, keys, values)
    monkeypatch.setattr(attention, "_products_beat_fusion", lambda queries: True)
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 64)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", None)
    torch.testing.assert_close(attention.attend(queries, keys, values), fused)


@pytest.mark.parametrize("scale", [1, 5])
def test_attention_in_blocks_keeps_bfloat16s_digits_however_large_the_scores(scale, monkeypatch):
    queries, keys, values = (torch.randn(shape) for shape in [(64, 4, 128), (2, 200, 128), (2, 200, 128)])
    inputs = [x.to(BF16) for x in (scale * queries, scale * keys, values)]
    exact = attention.attend(*(x.double() for x in inputs))
    monkeypatch.setattr(attention, "_products_beat_fusion", lambda queries: True)
    assert error(attention.attend(*inputs), exact) < 0.003


def test_a_chunks_mask_grows_only_in_step_with_the_context():
    mask = attention.causal_mask(tokens=3, context=5, group=2, like=torch.empty(0))
    assert (mask == 0).tolist() == [[True] * seen + [False] * (5 - seen) for seen in (3, 4, 5)] * 2
