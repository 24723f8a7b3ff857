"""A split pass against an unsplit one. The ranks are threads here, and their collectives are gloo's."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import small
from tests.support.install import ROOT
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.loading.loader import load
from triton_omni.bagel.model.models import ImageModel
from triton_omni.dit.parallel.collectives import Collectives
from triton_omni.dit.parallel.share_pass import SharePass, exchanged_bytes, share_length
from triton_omni.dit.span_pass import SpanPass, make_branch_kvs
from triton_omni.pipeline.self_check.verdict import relative_error
from triton_omni.tools.bench.models import BAGEL_7B

CPU = torch.device("cpu")


class Counting(Collectives):
    received = 0

    def scatter(self, own, shares=()):
        self.received += 0 if shares else own.nbytes
        return super().scatter(own, shares)

    def all_gather(self, own, into=None):
        self.received += (self.size - 1) * own.nbytes
        return super().all_gather(own, into)


@pytest.fixture(scope="module")
def group():
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(5) as threads:

        @cache
        def connect(size):
            return list(threads.map(lambda rank: Counting(f"{folder}/{size}", rank, size, CPU), range(size)))

        yield lambda size, work: list(threads.map(work, connect(size)))
        connect.cache_clear()


@pytest.fixture(scope="module")
def model(small_checkpoint):
    return load(ImageModel, Checkpoint(small_checkpoint), CPU, torch.float32)


@torch.no_grad()
def run(model, patches, prefixes, collectives=None, *, kv_only=False):
    """Return the spans' KV, and the velocities unless `kv_only`."""
    generator, sizes = torch.Generator().manual_seed(0), model.config.transformer
    embeddings, *kvs = (
        torch.randn(shape, generator=generator).to(model.markers)
        for shape in [(1, patches, sizes.width), *map(sizes.kv_shape, prefixes)]
    )
    contexts = make_branch_kvs(model, [([kv], kv.shape[3]) for kv in kvs], patches)
    for context in contexts:
        context.span_kv.fill_(torch.nan)  # so that a slot that no rank fills shows
    if collectives:
        way = SharePass(model, contexts, collectives, kv_only=kv_only)
    else:
        way = SpanPass(model, contexts, kv_only=kv_only)
    own = None if collectives and collectives.rank else embeddings
    velocities = way.run(model.image_expert, own)
    kv = torch.cat([context.span_kv for context in contexts], 3).float()
    return [kv] if kv_only else [kv, velocities.float()]


def assert_agree(shared, alone, tolerance):
    for results in shared:
        assert all(map(torch.equal, results, shared[0]))
        for found, expected in zip(results, alone, strict=True):
            assert found.shape == expected.shape
            assert relative_error(found, expected) <= tolerance


@settings(max_examples=25)
@given(
    st.integers(2, 5), st.integers(1, 40), st.lists(st.integers(0, 40), min_size=1, max_size=3), st.booleans()
)
@example(5, 1, [3, 0], False)  # four ranks have only padding
@example(4, 5, [3, 0, 9], False)  # the last has none of its own, though there are more patches than ranks
def test_every_rank_gets_the_unsplit_result(group, model, ranks, patches, prefixes, kv_only):
    shared = group(ranks, lambda own: run(model, patches, prefixes, own, kv_only=kv_only))
    assert_agree(shared, run(model, patches, prefixes, kv_only=kv_only), 1e-5)


@pytest.mark.parametrize(("dtype", "quantize"), [(torch.bfloat16, None), (torch.float32, "int8")])
def test_other_precisions_agree_within_their_rounding(group, small_checkpoint, dtype, quantize):
    model = load(ImageModel, Checkpoint(small_checkpoint), CPU, dtype, quantize)
    assert_agree(group(3, lambda own: run(model, 7, [5, 0], own)), run(model, 7, [5, 0]), 0.02)


def test_the_bytes_of_a_step_are_as_calculated(group, model):
    def count(collectives):
        collectives.received = 0
        run(model, 16, [9, 0], collectives)
        return collectives.received

    for ranks in 2, 3:
        assert sum(group(ranks, count)) == exchanged_bytes(small.CONFIG, 16, 2, ranks, 4)


def test_no_rank_receives_over_half_a_gigabyte_in_a_guided_step_and_the_docs_have_the_figures():
    def gigabytes(ranks):
        """What a follower receives, which is the leader's and its embeddings, and what all do."""
        patches, width = BAGEL_7B.latent_grid**2, BAGEL_7B.transformer.width
        total, embeddings = (
            exchanged_bytes(BAGEL_7B, patches, 2, ranks, 2),
            share_length(patches, ranks) * width * 2,
        )
        return (total + embeddings) / ranks / 1e9, total / 1e9

    assert gigabytes(2)[1] <= 0.5
    assert max(gigabytes(ranks)[0] for ranks in range(2, 17)) <= 0.5
    for row in zip(*map(gigabytes, (2, 3, 4, 8)), strict=True):
        assert " | ".join(f"{each:.2f}" for each in row) in (ROOT / "docs/scaling.md").read_text()
