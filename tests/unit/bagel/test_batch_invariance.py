"""A decoded token's bits depend on its own request alone."""

import pytest
import torch

from triton_omni.ar.contract import Draw
from triton_omni.ar.pytorch.messages import ScheduledChunk, Step
from triton_omni.ar.pytorch.pool import KvPool
from triton_omni.ar.pytorch.runner import Runner
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.layers.kernels import swiglu
from triton_omni.bagel.linear import Linear, tuning
from triton_omni.bagel.linear.packed import HalfLinear, OneDnnLinear, PackedLinear
from triton_omni.bagel.loading.loader import load
from triton_omni.bagel.model.models import TextModel
from triton_omni.jobs.messages import SamplingParams

CPU = torch.device("cpu")
SEATS = [(2, 1), (3, 0), (7, 4), (16, 15), (17, 16), (33, 20)]  # how many rows there are, and which is ours
KERNELS = [
    *((dtype, kind) for dtype in (torch.float32, torch.bfloat16) for kind in (OneDnnLinear, PackedLinear)),
    (torch.bfloat16, HalfLinear),
]


@pytest.fixture(params=[1, 2, 3], ids="{}_threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture(
    params=[*KERNELS, (torch.bfloat16, None)],
    ids=lambda pair: f"{pair[0]}_{getattr(pair[1], '__name__', 'int8')}",
)
def precision(request, monkeypatch):
    """Every kernel that decodes on some CPU, and int8."""
    dtype, kind = request.param
    if kind is None:
        return dtype, "int8"
    if not tuning._works(kind.take_over, CPU, dtype):
        pytest.skip("this CPU lacks the kernel")
    monkeypatch.setattr(tuning, "_candidates", lambda *_: [kind])
    return dtype, None


@pytest.fixture
def model(small_checkpoint, precision):
    return load(TextModel, Checkpoint(small_checkpoint), CPU, *precision)


def run(model, blocks, prompt_tokens, rows=1, seat=0):
    """Prefill, then decode one token in `seat` of `rows`. Return that token's logits and all the job's KV."""
    pool = KvPool(model.config.transformer, 80, CPU, model.embed_tokens.weight.dtype)
    pool.kv.normal_(generator=torch.Generator().manual_seed(rows))
    runner, logits = Runner(model, pool), []
    runner.run(
        Step(
            0,
            (ScheduledChunk("ours", blocks, 0, 0, tuple(range(prompt_tokens)), Draw(SamplingParams(2), 0)),),
        )
    )
    pieces = [
        ScheduledChunk(f"other-{n}", (40 + n,), n % 15, 7 * n, (n,), Draw(SamplingParams(1), 0))
        for n in range(rows - 1)
    ]
    pieces.insert(
        seat, ScheduledChunk("ours", blocks, prompt_tokens, prompt_tokens, (), Draw(SamplingParams(2), 1))
    )
    with model.lm_head.register_forward_hook(lambda _, inputs, output: logits.append(output)):
        runner.run(Step(1, tuple(pieces)))
    return logits[0][seat], pool.read(blocks, range(prompt_tokens + 1))


def same(first, second):
    return all(map(torch.equal, first, second))


def test_a_decode_row_ignores_its_neighbours_their_number_and_its_place(model, threads):
    alone = run(model, (0, 1), 21)
    assert [seat for seat in SEATS if not same(run(model, (0, 1), 21, *seat), alone)] == []


@pytest.mark.parametrize("prompt_tokens", [17, 48, 200])
def test_fragmented_blocks_give_the_bytes_of_adjacent_ones(model, prompt_tokens):
    adjacent = run(model, tuple(range(13)), prompt_tokens)
    assert same(run(model, tuple(range(5, 18)), prompt_tokens), adjacent)
    assert same(run(model, tuple(range(38, 0, -3)), prompt_tokens), adjacent)


@torch.no_grad()
def test_a_wide_projections_row_ignores_its_neighbours(precision, threads):
    """Wide enough that the work is split between threads, and that fewer rows than 16 are tried."""
    dtype, quantize = precision
    torch.manual_seed(0)
    linear = Linear(896, 2 * 2500, dtype=dtype)
    tuning.tune(linear, quantize)
    ours = torch.randn(1, 896).to(dtype)
    alone = swiglu(linear.product(ours, True), None, True)[0]
    for rows, seat in SEATS:
        batch = torch.randn(rows, 896).to(dtype)
        batch[seat] = ours
        assert torch.equal(swiglu(linear.product(batch, True), None, True)[seat], alone), (rows, seat)


@torch.no_grad()
def test_a_row_is_padded_to_the_fewest_rows_that_agree_even_if_they_do_not_divide_sixteen():
    shapes = []

    class OffBelowThreeRows(Linear):
        """A stand-in for a kernel that sums one or two rows in another order."""

        def _multiply(self, x):
            shapes.append(len(x))
            return x + (len(x) < 3)

    OffBelowThreeRows(1024, 1024)(torch.zeros(1, 1024), separate_rows=True)
    assert shapes[-1] == 3
