"""Spans that outlive their request: what is reused, what never is, and that no answer can tell."""

import itertools
import json

import pytest
from msgspec.structs import replace
from PIL import ExifTags, Image

from tests.integration.coordinator.test_rules import DAMAGE
from tests.support import small, workload
from tests.support.calls import Bytes
from tests.support.small import TOKEN_BYTES
from tests.support.workload import RED, ROOM_FOR_ONE_EDIT, WIDE, mixed
from triton_omni import Pipeline, SetupError
from triton_omni.api.errors import Reason, StageFailed
from triton_omni.coordinator.image_decoder import ImageDecoder
from triton_omni.jobs.messages import DenoiseJob, Finished, ImageSpanJob, Progress
from triton_omni.kv.store import store_full

# In a scope, as only there are texts cached too.
CHAT, EDIT, PICTURE = (
    {**each, "cache_salt": "a tenant"} for each in (workload.CHAT, workload.EDIT, workload.PICTURE)
)
QUESTION = {**CHAT, "images": [RED]}
THINKING = {**PICTURE, "think": True, "max_tokens": 8, "ignore_eos": True}


def cached(info):
    return [span["cached"] for span in info["spans"]]


def hits(rig, inputs):
    return cached(rig.start(inputs).result().info)


def history(texts):
    return json.dumps([{"role": "user", "content": text} for text in texts])


def test_a_second_question_about_a_picture_neither_decodes_nor_computes_it(rig, uncached, monkeypatch):
    again = {**QUESTION, "text_input": "and its colour?"}
    expected = uncached(again)
    assert hits(rig, QUESTION) == [False, False]
    monkeypatch.delattr(ImageDecoder, "decode")
    result = rig.start(again).result()
    assert Bytes.of(result) == expected
    assert cached(result.info) == [True, False]
    assert result.info["cached_tokens"] == result.info["spans"][0]["tokens"]
    assert (len(rig.stages.dit.jobs), rig.metrics.values["cache_hits_total"]) == (1, 1)
    rig.assert_idle()


def test_a_picture_that_is_not_decoded_again_is_still_upright(rig, uncached):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    edit = {**EDIT, "images": [small.as_file(small.noise_image(size=(64, 32)), exif=exif)]}
    for inputs in (edit, edit, {**edit, "seed": 9}):
        result = rig.start(inputs).result()
        assert (result.image.size, Bytes.of(result)) == ((32, 64), uncached(inputs))


def test_rule_5_a_cached_span_is_keyed_by_prefix_content_salt_and_noise(rig):
    rig.answer(EDIT)
    # The spans are the source's VAE and ViT, the prompt after them, and the prompt alone.
    assert hits(rig, EDIT) == [True, True, True, True]
    assert hits(rig, {**EDIT, "text_input": "make it pink"}) == [True, True, False, False]
    assert hits(rig, {**EDIT, "images": [small.as_file(small.noise_image(7, (64, 64)))]})[:3] == [False] * 3
    assert hits(rig, {**EDIT, "seed": 3}) == [False, False, False, True]
    assert hits(rig, {**EDIT, "cache_salt": "another tenant"}) == [False] * 4
    assert not any(hits(rig, {**EDIT, "messages": history(["first"])}))
    assert not any(hits(rig, QUESTION)), "its ViT span follows no VAE span"


def test_the_think_prompt_is_computed_once_and_a_thought_every_time(rig):
    rig.answer(THINKING)
    assert hits(rig, {**THINKING, "text_input": "a dog"}) == [True, False, False]
    assert hits(rig, THINKING) == [True, True, False]


def test_a_source_under_a_random_seed_takes_no_room(rig):
    spans = rig.start({**EDIT, "seed": None}).result().info["spans"]
    prompt_alone = spans[-1]["tokens"]
    assert rig.metrics.values["span_cache_bytes"] == prompt_alone * TOKEN_BYTES


def test_a_growing_chat_computes_little_more_than_its_new_turns(rig, uncached):
    turns, before = [], 0
    for number in range(14):
        inputs = {**CHAT, "text_input": f"turn {number}?", "messages": history(turns), "max_tokens": 2}
        result = rig.start(inputs).result()
        assert Bytes.of(result) == uncached(inputs)
        assert 0.8 * before <= result.info["cached_tokens"] <= before
        before = sum(span["tokens"] for span in result.info["spans"][:-1])
        turns += [inputs["text_input"], "an answer " * (1 + number % 3)]


def test_thousands_of_tiny_turns_are_few_jobs_that_load_little(rig):
    spans = rig.start({**CHAT, "messages": history([""] * 2000)}).result().info["spans"]
    assert sum(span["tokens"] for span in spans[:-1]) == 4000
    assert len(rig.stages.ar.jobs) <= 35
    assert sum(ticket.tokens for job in rig.stages.ar.jobs for ticket in job.prefix) <= 6 * 4000


def test_the_bytes_are_the_same_with_the_cache_off_cold_warm_or_half_evicted(make_rig, uncached, trigger):
    requests = list(mixed(trigger).values())
    requests += [{**inputs, "user": "a user"} for inputs in requests[::2]]
    requests.append({**EDIT, "messages": history(["one", "two", "three"] * 3)})
    expected = [uncached(inputs) for inputs in requests]
    roomy, cramped = make_rig(), make_rig(span_cache_bytes=ROOM_FOR_ONE_EDIT)
    for rig in roomy, cramped:
        for _ in range(2):
            started = [rig.start(inputs) for inputs in requests]
            assert [Bytes.of(request.result()) for request in started] == expected
            rig.assert_idle()
        # What a crowd leaves in a small cache depends on who ends last.
        assert rig.answer(EDIT) == rig.answer(EDIT) == uncached(EDIT)
    assert 0 < cramped.metrics.values["cache_hits_total"] < roomy.metrics.values["cache_hits_total"]
    assert cramped.metrics.values["span_cache_bytes"] <= ROOM_FOR_ONE_EDIT


def test_a_cache_as_large_as_the_store_yields_to_every_request(make_rig, uncached):
    rig, used = make_rig(kv_store_bytes=ROOM_FOR_ONE_EDIT, span_cache_bytes=ROOM_FOR_ONE_EDIT), []
    put = rig.store.put

    def measured(*arguments, **options):
        blob = put(*arguments, **options)
        used.append(sum(path.stat().st_size for path in rig.folder.iterdir()))
        return blob

    rig.store.put = measured
    for seed in (1, 2, 3, 3):
        assert rig.answer({**EDIT, "seed": seed}) == uncached({**EDIT, "seed": seed})
    assert ROOM_FOR_ONE_EDIT / 2 < max(used) <= ROOM_FOR_ONE_EDIT
    assert rig.metrics.values["cache_hits_total"] == 1 + 1 + 4


def test_of_two_requests_that_compute_a_span_at_once_both_go_on_from_one_copy(rig):
    """As on replicas with different GPUs, no two computations of a span have the same bytes."""
    publish, nudges = rig.dit._spans.publish, itertools.count(1)
    rig.dit._spans.publish = lambda key, prefix, kv, positions: publish(
        key, prefix, kv + 1e-6 * next(nudges), positions
    )
    both = rig.gate(rig.dit, "submit", lambda job, _: isinstance(job, ImageSpanJob), count=2)
    requests = [rig.start({**QUESTION, "images": [RED, WIDE]}) for _ in range(2)]
    both.wait(2)
    both.open()
    assert all(request.result().text for request in requests)
    published = [event.ticket for event in rig.stages.dit.events if isinstance(event, Finished)]
    assert len({ticket.blob.checksum for ticket in published}) == 4
    assert hits(rig, {**QUESTION, "images": [RED, WIDE]}) == [True, True, False]
    assert len({job.prefix for job in rig.stages.ar.jobs}) == 1
    rig.assert_idle()


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_request_whose_cached_spans_are_lost_runs_again_without_them(rig, uncached, damage):
    rig.answer(EDIT)
    for path in list(rig.folder.iterdir()):
        DAMAGE[damage](path)
    result = rig.start(EDIT).result()
    assert (Bytes.of(result), result.info["cached_tokens"]) == (uncached(EDIT), 0)
    assert list(rig.folder.iterdir()) == []
    assert [any(hits(rig, EDIT)) for _ in range(2)] == [False, True]
    assert rig.metrics.values["requests_total:image:stage_failed"] == 0
    rig.assert_idle()


def lose_a_span_before_denoising(rig, times=1):
    losses = list(range(times))

    def spoil(job, emit):
        if isinstance(job, DenoiseJob) and losses:
            losses.pop()
            rig.store.release(job.branches["gen"][0].blob.key)

    rig.gate(rig.dit, "submit", spoil)


def test_running_again_repeats_no_text(rig, uncached):
    rig.answer(THINKING)
    lose_a_span_before_denoising(rig)
    request = rig.start(THINKING)
    assert Bytes.of(request.result()) == uncached(THINKING)
    updates = [event for event in request.events if isinstance(event, Progress)]
    assert "".join(update.text for update in updates) == request.result().text != ""
    assert [update.info["event"] for update in updates].count("queued") == 1
    assert rig.metrics.values["kv_transfer_failures_total:load"] == 1


def test_running_again_repeats_no_step(rig):
    rig.answer(THINKING)
    get, losses = rig.store.get, [StageFailed("missing KV: the picture was evicted", Reason.KV_LOST)]

    def forgetful(blob, label=b""):
        if losses and not label:
            raise losses.pop()
        return get(blob, label)

    rig.store.get = forgetful
    request = rig.start(THINKING)
    assert request.result().image_bytes
    assert [event.info["step"] for event in request.events if "step" in event.info] == [1, 2]
    assert not losses


def test_a_second_run_that_would_contradict_streamed_text_fails_by_name(rig):
    """Replicas on different GPUs could do that. Here the second thought is decoded after other ids."""
    rig.answer(THINKING)
    lose_a_span_before_denoising(rig)
    submit, thoughts = rig.ar.submit, itertools.count()

    def unrepeatable(job, emit):
        if job.decoding and next(thoughts):
            job = replace(job, ids=(5, 6, 7))
        submit(job, emit)

    rig.ar.submit = unrepeatable
    with pytest.raises(StageFailed, match="changed what had been sent"):
        rig.answer(THINKING)
    rig.assert_idle()


def test_kv_that_is_lost_in_the_second_run_too_fails_by_name(rig):
    rig.answer(PICTURE)
    lose_a_span_before_denoising(rig, times=2)
    with pytest.raises(StageFailed, match="dit: missing KV"):
        rig.answer(PICTURE)
    assert rig.metrics.values["kv_transfer_failures_total:load"] == 2
    rig.assert_idle()


def test_the_cache_gives_its_room_up_when_shared_memory_is_full(rig, uncached):
    rig.answer(QUESTION)
    (cached_file,), put = rig.folder.iterdir(), rig.store.put

    def full_until_it_is_gone(*arguments, **options):
        if cached_file.exists():
            raise store_full()
        return put(*arguments, **options)

    rig.store.put = full_until_it_is_gone
    assert rig.answer(PICTURE) == uncached(PICTURE)
    rig.assert_idle()


def test_closing_frees_the_cache(rig):
    rig.answer(EDIT)
    assert list(rig.folder.iterdir())
    rig.coordinator.close()
    assert (list(rig.folder.iterdir()), rig.metrics.values["span_cache_bytes"]) == ([], 0)


def test_a_pipeline_has_a_cache_unless_it_is_off_and_never_one_beyond_its_store(
    small_pipeline, small_checkpoint
):
    question = {**QUESTION, "cache_salt": "a pipeline's"}
    assert [cached(small_pipeline.generate(**question).info)[0] for _ in range(2)] == [False, True]
    with Pipeline(small_checkpoint, span_cache_bytes=0, self_check=False) as off:
        assert [off.generate(**question).info["cached_tokens"] for _ in range(2)] == [0, 0]
    with pytest.raises(SetupError, match=r"span_cache_bytes is 2001.*kv_store_bytes is 2000"):
        Pipeline(small_checkpoint, kv_store_bytes=2000, span_cache_bytes=2001, self_check=False)
