"""A preempted job gets its own bytes back. The pool starts as NaN, and holds one of these jobs at a time."""

import pytest
import torch

from tests.support.server import wait_until
from triton_omni.jobs.messages import Finished, SamplingParams

POOL, TOKENS = 128, 70
PROMPT = range(10, 50)


def start_together(rig, jobs):
    busy = rig.gate(rig.runner, "run")
    started = [rig.text(ids, decoding, **options) for ids, decoding, options in jobs]
    rig.settle()
    busy.open()
    return started


def preempted(rig):
    """A job that is swapped out, and stays so until the gate lets its rival run."""
    gate = rig.gate(rig.runner, "run", lambda step: step.chunks[0].ids == (1,) * 100)
    victim, rival = start_together(
        rig, [(PROMPT, SamplingParams(TOKENS), {}), ([1] * 100, SamplingParams(4), {})]
    )
    gate.wait()
    return victim, rival, gate


def assert_nothing_held(rig):
    rig.assert_idle()
    wait_until(lambda: not rig.ar._swapped, what="free host memory")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("async_scheduling", [True, False])
def test_preempted_jobs_give_the_tokens_and_the_kv_of_undisturbed_ones(make_rig, dtype, async_scheduling):
    def outcomes(rig, start):
        prefix = (rig.text(range(21), publish=True).ending().ticket,)
        jobs = [
            (
                range(n, n + 30),
                SamplingParams(TOKENS, temperature=n % 2, seed=n),
                {"prefix": prefix[: n // 2], "publish": True},
            )
            for n in range(4)
        ]
        return [
            (rig.spans.load((*options["prefix"], job.ending().ticket))[-1], job.tokens)
            for job, (_, _, options) in zip(start(rig, jobs), jobs, strict=True)
        ]

    def one_by_one(rig, jobs):
        return (rig.text(ids, decoding, **options) for ids, decoding, options in jobs)

    roomy = make_rig(dtype=dtype)
    tight = make_rig(dtype=dtype, kv_cache_tokens=POOL, async_scheduling=async_scheduling)
    swapped = set()
    tight.gate(tight.ar, "_swap_in", lambda swap: swapped.add(swap.job_id))
    for found, expected in zip(outcomes(tight, start_together), outcomes(roomy, one_by_one), strict=True):
        assert found[1] == expected[1]
        assert torch.equal(found[0], expected[0])
    assert len(swapped) == 4
    assert tight.metrics.values["preemptions_total"] >= 4
    assert roomy.metrics.values["preemptions_total"] == 0
    assert (tight.metrics.values["kv_blocks_in_use"], tight.ar._swapped) == (0, {})


def test_a_job_that_is_preempted_between_chunks_goes_on_from_there(make_rig):
    ids = [n % 300 for n in range(17 * 256)]
    roomy, tight = make_rig(kv_cache_tokens=8192), make_rig(kv_cache_tokens=len(ids))
    job, _ = start_together(tight, [(ids, None, {"publish": True}), (PROMPT, None, {})])
    assert torch.equal(tight.kv(job), roomy.kv(roomy.text(ids, publish=True)))
    assert tight.metrics.values["preemptions_total"] == 1


@pytest.mark.parametrize("direction", ["out", "in"])
def test_a_failed_swap_fails_its_job_alone(make_rig, rig, monkeypatch, direction):
    def fail(*_):
        raise MemoryError("no room")

    tight = make_rig(kv_cache_tokens=POOL)
    monkeypatch.setattr(tight.pool, f"swap_{direction}", fail)
    victim, rival, gate = preempted(tight)
    gate.open()
    assert victim.error_text() == f"stage_failed: ar: swapping KV {direction}: MemoryError: no room"
    expected = [rig.text(PROMPT, SamplingParams(TOKENS)), rig.text([1] * 100, SamplingParams(4))]
    assert all(isinstance(job.ending(), Finished) for job in (rival, *expected))
    assert (victim.tokens, rival.tokens) == (expected[0].tokens[: len(victim.tokens)], expected[1].tokens)
    assert_nothing_held(tight)


@pytest.mark.parametrize("end", ["abort", "deadline"])
def test_a_swapped_job_and_a_waiting_one_can_end_and_leave_nothing(make_rig, end):
    rig = make_rig(kv_cache_tokens=POOL)
    victim, rival, gate = preempted(rig)
    waiting = rig.text(PROMPT)
    rig.settle()
    assert (list(rig.ar._swapped), rig.metrics.values["requests_waiting:ar"]) == ([victim.id], 2)
    if end == "abort":
        rig.ar.abort(victim.id), rig.ar.abort(waiting.id)
        assert all(job.error_text().startswith("cancelled: ") for job in (victim, waiting))
    else:
        rig.skip_time(3600)
        for job, phase in (victim, "swapped"), (waiting, "waiting"), (rival, "running"):
            assert job.error_text() == f"timeout: ar: the deadline passed while {phase}"
    gate.open()
    assert_nothing_held(rig)
