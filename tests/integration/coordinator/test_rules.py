"""The eight rules of docs/guarantees.md. The pool starts as NaN, so unwritten KV cannot pass for any."""

import logging
from functools import partial

import pytest
import torch

from tests.support.rig import join_transfers
from tests.support.server import wait_until
from tests.support.workload import EDIT, RED, WIDE, transfer_modes
from triton_omni.api.errors import StageFailed
from triton_omni.ar.pytorch.sequence import CHUNK_TOKENS
from triton_omni.jobs.messages import DenoiseJob, Failed, Finished, SamplingParams

PROMPT = range(10, 30)
TWO_CHUNKS = range(CHUNK_TOKENS + 40)


@pytest.fixture(params=["host", "device"])
def make_rig(make_rig, request):
    """Every test runs on both tiers of the store."""
    return partial(make_rig, share_weights=request.param == "device")


@pytest.fixture
def alone(make_rig):
    return make_rig(async_scheduling=False)


def sampled(seed=0, max_tokens=12, stop_ids=()):
    return SamplingParams(max_tokens, stop_ids, temperature=1.0, seed=seed)


def until_fourth_token(alone):
    """A decoding whose trigger comes long before its `max_tokens`, and the tokens up to there."""
    free = alone.text(PROMPT, sampled())
    free.ending()
    assert free.tokens[3] not in free.tokens[:3]
    return sampled(stop_ids=(free.tokens[3],)), free.tokens[:4]


def starts_at(slot):
    return lambda step: any(piece.first_slot == slot for piece in step.chunks)


def launch_past_the_trigger(rig, decoding):
    """The trigger's step is held until the next is launched, which a busy host might otherwise never do."""
    at_the_trigger = rig.gate(rig.runner, "run", starts_at(len(PROMPT) + 2))
    past_the_trigger = rig.gate(rig.runner, "run", starts_at(len(PROMPT) + 3))
    job = rig.text(PROMPT, decoding, publish=True)
    wait_until(lambda: len(job.tokens) == 3)
    at_the_trigger.open()
    past_the_trigger.wait()
    return job, past_the_trigger


def test_rule_1_a_span_is_not_published_while_its_last_chunk_is_in_flight(rig, alone):
    last_chunk = rig.gate(rig.runner, "run", starts_at(CHUNK_TOKENS))
    job = rig.text(TWO_CHUNKS, publish=True)
    last_chunk.wait()
    rig.settle()
    join_transfers()
    last_chunk.open()
    assert rig.kv(job).isfinite().all()
    assert torch.equal(rig.kv(job), alone.kv(alone.text(TWO_CHUNKS, publish=True)))


def test_rule_1_tokens_launched_past_a_trigger_are_not_published(rig, alone):
    decoding, _ = until_fourth_token(alone)
    job, _ = launch_past_the_trigger(rig, decoding)
    assert rig.kv(job).isfinite().all()
    assert job.ending().ticket.tokens == len(PROMPT) + 3
    assert torch.equal(rig.kv(job), alone.kv(alone.text(PROMPT, decoding, publish=True)))


def test_rule_2_a_job_stops_at_its_trigger(rig, alone):
    decoding, expected = until_fourth_token(alone)
    save = rig.gate(rig.pool, "read")
    job, past_the_trigger = launch_past_the_trigger(rig, decoding)
    save.wait()
    past_the_trigger.open()
    rig.text([1]).ending()  # its step is committed after the one that was launched too far
    assert past_the_trigger.passed
    save.open()
    assert isinstance(job.ending(), Finished)
    assert job.tokens == expected


def test_rule_2_chunks_do_not_depend_on_neighbours(make_rig, alone):
    rig, chunks = make_rig(max_batch_tokens=CHUNK_TOKENS + 20), []
    busy = rig.gate(rig.runner, "run", count=1)
    rig.gate(rig.runner, "run", lambda step: chunks.extend((p.job_id, p.tokens) for p in step.chunks))
    rig.text([1], sampled())  # fills both steps in flight, so that the next two jobs meet in one
    busy.wait()
    rig.text(range(100))
    job = rig.text(TWO_CHUNKS, publish=True)
    rig.settle()
    busy.open()
    assert torch.equal(rig.kv(job), alone.kv(alone.text(TWO_CHUNKS, publish=True)))
    assert [tokens for job_id, tokens in chunks if job_id == job.id] == [CHUNK_TOKENS, 40]


def every_prefix(paths):
    return {path[:length] for path in paths for length in range(1, len(path) + 1)}


@pytest.mark.parametrize("mode", transfer_modes(None))
def test_rule_3_every_span_of_every_branch_is_forwarded_by_its_own_ticket(rig, trigger, mode):
    releases = rig.gate(rig.store, "release")
    request = rig.start({**transfer_modes(trigger)[mode], "images": [RED]})
    releases.wait()
    events = rig.stages.ar.events + rig.stages.dit.events
    published = [event.ticket.blob for event in events if isinstance(event, Finished) and event.ticket]
    (denoising,) = [job for job in rig.stages.dit.jobs if isinstance(job, DenoiseJob)]
    assert denoising.branches.keys() == {"gen", "cfg_text", "cfg_img"}
    assert {ticket.blob for path in denoising.branches.values() for ticket in path} == set(published)
    spans = {path[-1].blob: rig.spans.load(path)[-1] for path in every_prefix(denoising.branches.values())}
    assert len({kv.numpy().tobytes() for kv in spans.values()}) == len(published), "a span was computed twice"
    releases.open()
    result = request.result()
    if mode == "special_token_stop":
        assert result.text.endswith(trigger)
    rig.assert_idle()


def test_rule_4_an_idle_engine_hears_that_a_copy_has_ended(make_rig):
    rig = make_rig(kv_cache_tokens=32)  # so that one leak stops the next job
    for _ in range(8):
        save = rig.gate(rig.pool, "read")
        job = rig.text(PROMPT, publish=True)
        save.wait()
        rig.settle()
        save.open()
        assert job.ending().ticket.tokens == len(PROMPT)
        assert rig.metrics.values["kv_blocks_in_use"] == 0


@pytest.mark.parametrize("end", ["finishes", "expires"])
def test_rule_4_blocks_stay_pinned_until_their_copy_ends(make_rig, end):
    rig = make_rig(kv_cache_tokens=32)
    save = rig.gate(rig.pool, "read")
    aborted = rig.text(PROMPT, publish=True)
    save.wait()
    rig.ar.abort(aborted.id)
    successor = rig.text(PROMPT)
    rig.settle()
    assert isinstance(aborted.ending(), Failed)
    assert rig.metrics.values["requests_waiting:ar"] == 1
    save.open() if end == "finishes" else rig.skip_time(31)
    assert isinstance(successor.ending(), Finished)
    assert rig.metrics.values["kv_blocks_in_use"] == 0


def test_rule_5_a_warm_stage_remembers_nothing_of_earlier_images(rig, make_rig):
    edits = [
        EDIT,
        {**EDIT, "seed": 3},  # the same source with other noise
        {**EDIT, "think": True, "max_tokens": 3},  # after a prefix
        {**EDIT, "images": [WIDE]},
        {**EDIT, "images": [WIDE, RED]},  # at another position
    ]
    cold = [make_rig().answer(edit) for edit in edits]
    assert len(set(cold)) == len(edits)
    assert [rig.answer(edit) for edit in edits] == cold
    together = [rig.start(edit) for edit in reversed(edits)]
    assert [job.result().latent.tobytes() for job in together] == [one.latent for one in reversed(cold)]


def test_rule_6_a_job_that_sits_out_steps_keeps_its_pending_token(make_rig, alone):
    rig, steps = make_rig(max_batch_tokens=2), []
    busy = rig.gate(rig.runner, "run")
    rig.gate(rig.runner, "run", lambda step: steps.append([piece.job_id for piece in step.chunks]))
    jobs = [rig.text([seed + 1], sampled(seed)) for seed in range(5)]
    rig.settle()
    busy.open()
    for seed, job in enumerate(jobs):
        expected = alone.text([seed + 1], sampled(seed))
        assert isinstance(job.ending(), Finished)
        assert isinstance(expected.ending(), Finished)
        assert job.tokens == expected.tokens
        taken = [index for index, members in enumerate(steps) if job.id in members]
        assert taken[-1] - taken[0] >= len(taken), "it was never left out"


def test_rule_7_a_load_is_retried_under_a_new_id_and_the_late_losers_harm_nothing(make_rig, caplog):
    rig = make_rig(kv_cache_tokens=64)
    prefix = (rig.text(PROMPT, publish=True).ending().ticket,)
    expected = [rig.text([5], sampled(), prefix=prefix), rig.text(range(40, 70), sampled())]
    assert all(isinstance(job.ending(), Finished) for job in expected)

    losers = rig.gate(rig.spans, "load", count=2)
    retried = rig.text([5], sampled(), prefix=prefix)
    for attempt in (1, 2):
        losers.wait(attempt)
        rig.skip_time(31)
    assert isinstance(retried.ending(), Finished)

    midway = rig.gate(rig.runner, "run", starts_at(33))
    successor = rig.text(range(40, 70), sampled())  # in the blocks that the losers were loading for
    midway.wait()
    with caplog.at_level(logging.WARNING):
        losers.open()
        join_transfers()
        rig.settle()
    midway.open()
    assert isinstance(successor.ending(), Finished)
    assert [retried.tokens, successor.tokens] == [job.tokens for job in expected]
    assert rig.metrics.values["stale_completions_total"] == 2
    assert rig.metrics.values["kv_transfer_failures_total:load"] == 2
    assert caplog.text.count("late completion") == 1
    assert rig.metrics.values["kv_blocks_in_use"] == 0


def test_rule_7_a_loser_that_arrives_first_does_not_pass_for_its_retry(rig):
    prefix = (rig.text(PROMPT, publish=True).ending().ticket,)
    loser = rig.gate(rig.spans, "load")
    job = rig.text([5], sampled(), prefix=prefix)
    loser.wait()
    retry = rig.gate(rig.spans, "load")
    rig.skip_time(31)
    retry.wait()
    loser.open()
    wait_until(lambda: job.ended or rig.metrics.values["stale_completions_total"])
    assert job.events == []
    retry.open()
    assert isinstance(job.ending(), Finished)


def test_a_load_that_never_ends_fails_its_job_by_name(rig):
    prefix = (rig.text(PROMPT, publish=True).ending().ticket,)
    stuck = rig.gate(rig.spans, "load", count=3)
    job = rig.text([5], sampled(), prefix=prefix)
    for attempt in (1, 2, 3):
        stuck.wait(attempt)
        rig.skip_time(31)
    assert job.error_text() == "stage_failed: ar: a KV load took over 30 s (attempt 3)"
    assert rig.metrics.values["kv_blocks_in_use"] == 0


def test_rule_8_a_failed_copy_makes_no_ticket(rig):
    rig.gate(rig.pool, "read", lambda *_: [path.unlink() for path in rig.folder.iterdir()] and False)
    ending = rig.text(PROMPT, publish=True).ending()
    assert isinstance(ending, Failed)
    assert str(ending.failure.error).startswith("stage_failed: ar: missing KV")
    assert rig.metrics.values["kv_transfer_failures_total:save"] == 1
    assert rig.metrics.values["kv_transfers_total:save"] == 0


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "short": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "corrupt": lambda path: path.write_bytes(b"\0\0\0\0" + path.read_bytes()[4:]),
}


def push_to_host(rig):
    """Fill the device's tier with other spans, so that those before them are written back and evicted."""
    config, tier = rig.pool.config, rig.dit._spans
    for _ in range(3):
        tier.publish(key := rig.store.open_key(), (), torch.zeros(config.kv_shape(tier._budget // 2)), 1)
        join_transfers()
        rig.store.release(key)


@pytest.mark.parametrize("branch", ["gen", "cfg_text", "cfg_img"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_rule_8_a_branch_with_damaged_kv_fails_by_name_and_gives_no_picture(rig, damage, branch):
    """https://github.com/vllm-project/vllm-omni/issues/1791"""

    def spoil(job, emit):
        if isinstance(job, DenoiseJob):
            if rig.settings.share_weights and damage != "missing":  # only a copy can be short or corrupt
                push_to_host(rig)
            DAMAGE[damage](rig.store._path(job.branches[branch][-1].blob.key))

    rig.gate(rig.dit, "submit", spoil)
    with pytest.raises(StageFailed, match=f"^stage_failed: dit: {damage} KV"):
        rig.start({**EDIT, "negative_prompt": "blurry"}).result()
    assert rig.metrics.values["kv_transfer_failures_total:load"] == 1
    assert rig.metrics.values["requests_total:image:stage_failed"] == 1
    rig.assert_idle()
