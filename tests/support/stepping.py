"""A fixed series of AR steps, for holding one runner against another on any device."""

import random

import torch

from triton_omni.ar.contract import Draw
from triton_omni.ar.pytorch.messages import ScheduledChunk, Step
from triton_omni.ar.pytorch.pool import KvPool
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.layers.kernels import PLAIN
from triton_omni.bagel.loading.loader import load
from triton_omni.bagel.model.models import TextModel
from triton_omni.bagel.spec.config import BLOCK_TOKENS, blocks_for
from triton_omni.jobs.messages import SamplingParams

# The first two outgrow a block while they decode.
PROMPT_TOKENS = (254, 15, 1, 40, 7)
SITTINGS = [(0, 1, 2, 3, 4), (4, 2, 1, 0, 3), (1, 3, 4), (0, 2, 3), (2, 1, 4), (0,), (0, 4, 1)]
_POOL_BLOCKS, _FIRST_CHUNK = 40, 20


def model_and_pool(checkpoint, device, dtype=torch.float32, kernels=PLAIN):
    model = load(TextModel, Checkpoint(checkpoint), torch.device(device), dtype, kernels=kernels)
    pool = KvPool(model.config.transformer, _POOL_BLOCKS, torch.device(device), dtype)
    pool.kv.fill_(torch.nan)
    return model, pool


def steps(pending=True):
    """Jobs in scattered blocks prefill, then decode in changing company. Block 0 stays NaN.

    Without `pending` each token is given, so that rounding cannot send two runners different ways.
    """
    free, jobs = random.Random(0).sample(range(1, _POOL_BLOCKS), _POOL_BLOCKS - 1), []
    for tokens in PROMPT_TOKENS:
        jobs.append(tuple(free.pop() for _ in range(blocks_for(tokens + len(SITTINGS) + 1))))
    done = [0] * len(jobs)

    def chunk(job, count, given=True):
        slot, done[job] = done[job], done[job] + count
        ids = tuple((7 * job + 3 * at) % 300 for at in range(slot, done[job])) if given else ()
        decoding = (
            SamplingParams(9, temperature=job % 2, seed=job) if done[job] >= PROMPT_TOKENS[job] else None
        )
        return ScheduledChunk(
            str(job), jobs[job], slot, slot + 5 * job, ids, decoding and Draw(decoding, slot)
        )

    series = [
        [chunk(0, _FIRST_CHUNK)],
        [chunk(n, tokens - done[n]) for n, tokens in enumerate(PROMPT_TOKENS)],
    ]
    series += [[chunk(job, 1, not pending) for job in sitting] for sitting in SITTINGS]
    return [Step(index, tuple(chunks)) for index, chunks in enumerate(series)]


def one_by_one(series):
    """The same chunks, each in a step of its own."""
    return [Step(0, (chunk,)) for step in series for chunk in step.chunks]


def by_job(runner, pool, series):
    """Each job's tokens, and the bytes of its KV."""
    tokens, last = {}, {}
    for step in series:
        sampling = [chunk for chunk in step.chunks if chunk.draw]
        for chunk, token in zip(sampling, runner.run(step).wait().tolist(), strict=True):
            tokens.setdefault(chunk.job_id, []).append(token)
        last |= {chunk.job_id: chunk for chunk in step.chunks}
    kv = {job: pool.read(chunk.blocks, range(chunk.first_slot + chunk.tokens)) for job, chunk in last.items()}
    return tokens, {job: each.float().cpu().numpy().tobytes() for job, each in kv.items()}


def outcome(runner, model, pool, series):
    """Every step's tokens and logits, and the pool afterwards. All steps are queued before any is awaited."""
    tokens, logits, batches = [], [], []
    with model.lm_head.register_forward_hook(lambda _, inputs, output: batches.append(output)):
        for step in series:
            tokens.append(runner.run(step))
            if batches:  # their last rows may be padding
                logits.append(torch.cat(batches)[: sum(chunk.draw is not None for chunk in step.chunks)])
                batches.clear()
    kv = pool.read(
        tuple(range(_POOL_BLOCKS)), range(_POOL_BLOCKS * BLOCK_TOKENS)
    )  # all but the scratch block
    return [each.wait().tolist() for each in tokens], torch.cat(logits).float().cpu(), kv.float().cpu()


def assert_same_numbers(found, expected, tolerance):
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert torch.equal(ours.isnan(), theirs.isnan())
        assert (ours - theirs).nan_to_num().norm() / theirs.nan_to_num().norm() < tolerance
    assert found[1].isfinite().all()
