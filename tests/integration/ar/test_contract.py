"""What every AR engine promises. Expected numbers come from transformers' Qwen3, at true positions."""

import contextlib

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from tests.support import reference
from tests.support.engine_rig import PLACEMENT, REAL, Bench, error
from tests.support.rig import Gate
from tests.support.sampling import makes_draw, sample
from tests.support.server import wait_until
from tests.support.store_outage import take_down
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.export.cache import cached_text_model
from triton_omni.jobs.messages import Failed, Finished, SamplingParams
from triton_omni.jobs.ticket import next_position

EXACT = PLACEMENT["dtype"] == "float32"
TOLERANCE = reference.TOLERANCES[PLACEMENT["dtype"]]
ENGINES = {"pytorch": ("pytorch", {}), "trtllm": ("trtllm", {})}
if not REAL:
    ENGINES["trtllm-later"] = ("trtllm", {"responds_first": False, "reports_aborted": False})
IDS = tuple(range(40, 85))
ENDLESS = SamplingParams(4000)  # may fill the pool


@pytest.fixture(scope="module", params=ENGINES)
def shared_bench(request, library, tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("store"), *ENGINES[request.param]) as bench:
        yield bench


@pytest.fixture(scope="module")
def plain():
    """Return the KV and the logits of `ids`, after the KV `past`, from `position` on."""
    folder = cached_text_model(Checkpoint(reference.CHECKPOINT), "float32")
    qwen = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def run(ids, past=None, position=0):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(() if past is None else past.float()):
            cache.update(keys[None], values[None], layer)
        positions = position + torch.arange(len(ids))[None]
        logits = qwen(torch.tensor([ids]), position_ids=positions, past_key_values=cache).logits[0]
        kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
        return kv[:, :, :, -len(ids) :], logits

    return run


def picture(bench, seed, tokens=333):
    shape = bench.checkpoint.config.transformer.kv_shape(tokens)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return noise.to(getattr(torch, PLACEMENT["dtype"]))


def assert_computed(bench, plain, job, ids, prefix):
    """The job's KV is that of its ids and of its tokens but the last, and each token was the likeliest."""
    past = torch.cat(bench.spans.load(prefix), 3) if prefix else None
    kv, logits = plain([*ids, *job.tokens[:-1]], past, next_position(prefix))
    assert error(bench.kv(job, prefix), kv) <= TOLERANCE
    for row, token in zip(logits[len(ids) - 1 :], job.tokens, strict=False):
        assert row.max() - row[token] <= TOLERANCE * (row.max() - row.min())


@pytest.mark.parametrize("count", [1, 31, 32, 33, 300])
def test_a_prefill_publishes_its_ids_and_says_no_token(bench, plain, count):
    job = bench.finish(range(count), publish=True)
    assert job.tokens == []
    assert job.ending().ticket.layout.next_position == count
    assert_computed(bench, plain, job, range(count), ())


@pytest.mark.parametrize("tokens", [3, 19, 333])  # 19 ends the prefix with a block
def test_decoding_continues_an_image_at_its_true_position(bench, plain, tokens):
    text = bench.finish(IDS, publish=True).ending().ticket
    prefix = bench.as_image(picture(bench, 0, tokens), (text,))
    job = bench.finish((7, 8), SamplingParams(6), prefix=prefix, publish=True)
    assert len(job.tokens) == 6
    assert job.ending().ticket.layout.next_position == len(IDS) + 1 + 2 + 5
    assert {"queue", "transfer", "prefill", "decode"} <= job.ending().seconds.keys()
    assert_computed(bench, plain, job, (7, 8), prefix)


def test_a_trimmed_ticket_is_read_only_as_far_as_it_says(bench, plain):
    prefix = (bench.finish(IDS, publish=True).ending().ticket.trimmed(10),)
    assert_computed(
        bench, plain, bench.finish((5,), SamplingParams(2), prefix=prefix, publish=True), (5,), prefix
    )


def test_a_stop_token_is_said_and_has_no_kv(bench, plain):
    tokens = bench.finish(IDS, SamplingParams(8)).tokens
    stop = tokens[4]
    job = bench.finish(IDS, SamplingParams(8, stop_ids=(383, stop)), publish=True)
    assert job.tokens == tokens[: tokens.index(stop) + 1]
    assert_computed(bench, plain, job, IDS, ())


def test_jobs_that_look_alike_keep_their_own_images(bench, plain):
    prefixes = [bench.as_image(picture(bench, seed)) for seed in range(4)]
    first = bench.finish((9,), SamplingParams(4), prefix=prefixes[0], publish=True)
    others = [bench.start((9,), SamplingParams(4), prefix=prefix, publish=True) for prefix in prefixes[1:]]
    for job, prefix in zip([first, *others], prefixes, strict=True):
        assert isinstance(job.ending(), Finished)
        assert_computed(bench, plain, job, (9,), prefix)


def test_sampling_follows_the_jobs_own_seed(bench, plain):
    def decoding(seed, count=8, first_draw=0):
        return SamplingParams(count, temperature=1.5, top_p=0.9, seed=seed, first_draw=first_draw)

    alone, other = (bench.finish(IDS, decoding(seed)).tokens for seed in (1, 2))
    assert alone == bench.finish(IDS, decoding(1)).tokens != other
    if EXACT:  # in bfloat16, another batch or another cut rounds otherwise
        logits = plain([*IDS, *alone[:-1]])[1][len(IDS) - 1 :]
        assert alone == [int(sample(row, decoding(1), draw)) for draw, row in enumerate(logits)]
        together = [bench.start(IDS, decoding(2)), bench.start((*IDS, *alone[:3]), decoding(1, 5, 3))]
        assert [job.ending() and job.tokens for job in together] == [other, alone[3:]]


@contextlib.contextmanager
def holding_the_pool(bench, **options):
    """A running job that leaves no room for another, and is not preempted."""
    if bench.settings.ar_engine == "trtllm":  # which reserves all that a job might use
        yield bench.start(IDS, ENDLESS, **options)
        return
    prefix = bench.as_image(picture(bench, 0, 4000))
    within_its_turn = Gate(bench.engine._runner, "run", makes_draw(2), 1)
    try:
        yield bench.start(IDS, SamplingParams(40), prefix=prefix, **options)
    finally:
        within_its_turn.open()


def test_tokens_stream_and_an_abort_frees_the_pool_for_the_next_in_line(bench):
    with holding_the_pool(bench, publish=True) as running:
        wait_until(lambda: running.tokens)
        dropped, waiting = bench.start(IDS, ENDLESS), bench.start(IDS * 2, SamplingParams(2))
        wait_until(lambda: bench.gauges()[1] == 2, what="two waiting jobs")
        assert bench.gauges()[0] > 0
        for job in dropped, running:
            assert not job.ended
            bench.engine.abort(job.id)
            assert job.error_text().startswith("cancelled: ")
    assert isinstance(waiting.ending(), Finished)
    assert (len(waiting.tokens), dropped.tokens) == (2, [])


def test_an_abort_at_any_moment_ends_the_job_once(bench):
    prefix = bench.as_image(picture(bench, 0, 40))
    for turn in range(12):
        job = bench.start((1,), SamplingParams(1 + turn % 3), prefix=prefix, publish=True)
        if turn % 2:
            wait_until(lambda job=job: job.events)
        for job_id in job.id, job.id, "unknown":
            bench.engine.abort(job_id)
    bench.finish(IDS, SamplingParams(2))


def test_a_deadline_ends_a_running_job_and_a_waiting_one(bench):
    with holding_the_pool(bench, timeout_s=0.3) as running:
        for job in running, bench.start(IDS, ENDLESS, timeout_s=0.05):
            assert job.error_text().startswith("timeout: ar: ")


def test_missing_kv_fails_its_job_alone(bench):
    prefix = bench.as_image(picture(bench, 0))
    bench.store.release(prefix[0].blob.key)
    neighbour, job = bench.start(IDS, SamplingParams(4)), bench.start((1,), SamplingParams(4), prefix=prefix)
    assert job.error_text().startswith("stage_failed: ar: missing KV")
    assert job.tokens == []
    assert isinstance(neighbour.ending(), Finished)


def test_a_key_that_is_gone_gives_no_ticket(bench, monkeypatch):
    monkeypatch.setattr(bench.store, "open_key", lambda: "released")
    assert bench.start(IDS, publish=True).error_text().startswith("stage_failed: ar: missing KV")


@pytest.mark.parametrize(
    ("ids", "decoding"),
    [((), None), ((384,), None), ((-1,), None), (IDS, SamplingParams(0)), (IDS, SamplingParams(5000))],
)
def test_a_job_that_cannot_run_is_refused(bench, ids, decoding):
    assert bench.start(ids, decoding).error_text().startswith("stage_failed: ar: a job ")


@pytest.mark.parametrize("engine", ["pytorch", "trtllm"])
def test_the_whole_pool_can_be_used_and_closing_ends_every_job(library, tmp_path, engine):
    with Bench(tmp_path, engine, kv_cache_tokens=1024) as bench:
        prefix = bench.as_image(picture(bench, 0, 1020))
        assert bench.finish(range(4), prefix=prefix, publish=True).ending().ticket.tokens == 4
        jobs = [bench.start((1,), SamplingParams(1000)) for _ in range(3)]
        wait_until(lambda: jobs[0].tokens)
    assert all(job.ended and isinstance(job.ending(), Failed) for job in jobs[1:])
    assert jobs[0].ended
    assert bench.gauges() == (0, 0)


@pytest.mark.parametrize("method", ["get", "put"])
def test_a_store_that_is_down_is_not_tried_again_for_an_aborted_job(bench, method):
    prefix = (bench.finish(IDS, publish=True).ending().ticket,)
    with take_down(bench.store, method) as outage:
        job = bench.start(IDS, prefix=prefix, publish=True)
        outage.wait_for_a_try()
        bench.engine.abort(job.id)
        assert outage.outcome() == "the KV store failed: the copy was abandoned"


def test_tokens_carry_the_seconds_so_far_for_a_job_that_is_stopped(bench):
    first, *_, last, ending = bench.finish(IDS, SamplingParams(8)).events
    assert 0 < first.seconds["prefill"] == ending.seconds["prefill"]
    assert first.seconds.get("decode", 0) < last.seconds["decode"] <= ending.seconds["decode"]
