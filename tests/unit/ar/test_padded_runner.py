"""The GPU's way of running AR steps, on a CPU, against the CPU's own. Unwritten KV is NaN."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support import stepping
from tests.support.taping import Taping
from triton_omni.ar.processor import LogitsProcessor
from triton_omni.ar.pytorch.padded_runner import BATCH_ROWS, PaddedRunner, choose_rows
from triton_omni.ar.pytorch.runner import Runner
from triton_omni.ar.sampling import sample_rows, sample_step
from triton_omni.bagel.layers.kernels import PLAIN
from triton_omni.device.graphs import eagerly
from triton_omni.jobs.messages import Logprobs, SamplingParams

# A stand-in for the fused kernel, which a tape cannot record.
PAGED = replace(PLAIN, paged_attention=partial(PLAIN.paged_attention))

both_kernels = pytest.mark.parametrize("kernels", [PAGED, PLAIN], ids=["paged", "plain"])


@pytest.fixture(scope="module")
def expected(small_checkpoint):
    model, pool = stepping.model_and_pool(small_checkpoint, "cpu")
    return stepping.outcome(Runner(model, pool), model, pool, stepping.steps())


@pytest.fixture
def check(small_checkpoint, expected):
    def run(kernels, capture, rows=BATCH_ROWS):
        model, pool = stepping.model_and_pool(small_checkpoint, "cpu", kernels=kernels)
        found = stepping.outcome(PaddedRunner(model, pool, capture, rows), model, pool, stepping.steps())
        assert found[0] == expected[0]
        stepping.assert_same_numbers(found, expected, 1e-5)

    return run


def test_replayed_padded_batches_match_separate_rows(check):
    check(PAGED, taping := Taping())
    assert (taping.captured, taping.replayed_rows) == (1, [BATCH_ROWS] * 8)


@both_kernels
def test_a_step_that_takes_several_batches(check, kernels):
    check(kernels, taping := Taping(), rows=2)
    assert taping.replayed_rows == [2] * (16 if kernels is PAGED else 0)


@both_kernels
def test_without_graphs_the_same_batches_run_eagerly(check, kernels):
    check(kernels, eagerly)


def test_a_dropped_runner_frees_the_model_at_once(small_checkpoint):
    model, pool = stepping.model_and_pool(small_checkpoint, "cpu", kernels=PAGED)
    runner = weakref.ref(PaddedRunner(model, pool, eagerly))
    assert runner() is None


def round_by_shape(model, by_place=lambda place: 0 * place):
    """As on a GPU, a product's last bits then depend on its number of rows, and nothing pads them."""

    def product(linear, rows, separate_rows=False):
        exact = torch.cat([linear._multiply(row) for row in rows.split(1)])
        return exact * (1 + 1e-6 * (len(rows) + by_place(torch.arange(len(rows))[:, None])))

    for linear in model.modules():
        if isinstance(linear, torch.nn.Linear):
            linear.product = partial(product, linear)


@pytest.mark.parametrize("kernels", [PAGED, PLAIN, None], ids=["paged", "plain", "unpadded"])
def test_where_products_round_by_shape_a_job_has_the_same_bytes_alone_and_in_company(
    small_checkpoint, kernels
):
    def run(series):
        model, pool = stepping.model_and_pool(small_checkpoint, "cpu", kernels=kernels or PLAIN)
        round_by_shape(model)
        runner = PaddedRunner(model, pool, eagerly, rows=4) if kernels else Runner(model, pool)
        return stepping.by_job(runner, pool, series)

    assert (run(stepping.steps()) == run(stepping.one_by_one(stepping.steps()))) == bool(kernels)


@pytest.mark.parametrize("tile", [BATCH_ROWS, 16, 1])
def test_a_batch_is_no_larger_than_the_rows_that_round_alike(small_checkpoint, caplog, tile):
    model, _ = stepping.model_and_pool(small_checkpoint, "cpu")
    round_by_shape(model, by_place=lambda place: place // tile)
    assert choose_rows(model) == tile
    assert (f"decoding takes {tile} rows at a time" in caplog.text) == (tile < BATCH_ROWS)


@pytest.mark.parametrize("at_a_time", [1, 4, 16])
def test_sampling_in_fixed_groups_picks_the_same_tokens(at_a_time):
    logits = torch.randn(12, 50, generator=torch.Generator().manual_seed(0))
    draws = [(SamplingParams(1, temperature=row % 3, top_p=0.9, seed=row), row) for row in range(10)]
    expected = sample_rows(logits, draws).tolist()
    assert sample_rows(logits, draws, at_a_time).tolist() == expected != logits.argmax(1).tolist()


@pytest.mark.parametrize("at_a_time", [4, 16])
def test_so_do_rows_that_have_a_processor(at_a_time):
    logits = torch.randn(12, 50, generator=torch.Generator().manual_seed(0)).bfloat16()
    options = [{}, {"top_logprobs": 3}, {"logit_bias": ((7, 2.0),), "top_logprobs": 0}, {"min_p": 0.5}]
    draws = [(SamplingParams(1, temperature=row % 3, seed=row, **options[row % 4]), 0) for row in range(10)]

    def outcome(at_a_time):
        processors = [LogitsProcessor.of(params, None) for params, _ in draws]
        tokens = sample_step(logits, draws, processors, at_a_time).tolist()
        return tokens, [processor.latest.logprobs() for processor in processors if processor]

    assert outcome(at_a_time) == outcome(None)
    assert outcome(None)[0] != sample_rows(logits, draws).tolist()


def test_a_logprob_is_at_least_minus_9999():
    params = SamplingParams(1, top_logprobs=2, repetition_penalty=1e-9, prompt_ids=(1,))
    processor = LogitsProcessor(params, None)
    sample_step(torch.tensor([[20_000.0, 1.0]]), [(params, 0)], [processor])
    assert processor.latest.logprobs() == (Logprobs(-9999, ((0, 0), (1, -9999))),)


@both_kernels
def test_no_step_reads_from_the_device(small_checkpoint, kernels):
    """A meta tensor has no values, so `item`, `tolist` and a test of its truth all fail."""
    model, pool = stepping.model_and_pool(small_checkpoint, "meta", kernels=kernels)
    runner = PaddedRunner(model, pool, eagerly)
    assert [len(runner.run(step).wait()) for step in stepping.steps()[:3]] == [0, 5, 5]
