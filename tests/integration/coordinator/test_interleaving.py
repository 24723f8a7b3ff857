"""An interleaved answer computes only what it reads, and keeps every guarantee in every round."""

import json
import re
from itertools import groupby

import pytest

from tests.support import small
from tests.support.adapters import Trained
from tests.support.calls import Bytes
from tests.support.rig import join_transfers
from tests.support.sampling import makes_draw
from tests.support.server import wait_until
from tests.support.workload import ENDLESS_PICTURE, INTERLEAVED
from triton_omni.api.errors import Cancelled, InvalidArgument, Reason, StageFailed, Timeout
from triton_omni.jobs.messages import DenoiseJob, Failed, ImageSpanJob, Progress, TextJob


def heard(request, *events):
    return [each for each in request.events if isinstance(each, Progress) and each.info["event"] in events]


def kinds(jobs):
    return [
        "draw" if isinstance(job, DenoiseJob) else "vae" if job.noise else "vit"
        for job in jobs
        if not isinstance(job, TextJob)
    ]


def draws(rig):
    return kinds(rig.stages.dit.jobs).count("draw")


def test_the_parts_stream_in_order_and_nothing_reads_the_last_picture(rig):
    request = rig.start({**INTERLEAVED, "previews": 1})
    result = request.result()
    assert (result.info["parts"], result.info["finish_reason"]) == (["text", "image"] * 3, "length")
    assert kinds(rig.stages.dit.jobs) == ["vae", "vit", "draw"] * 3
    spans = [(job.prefix, job.ids) for job in rig.stages.ar.jobs]
    assert len(spans) == len(set(spans))

    by_part = groupby(heard(request, "text", "step", "preview", "image"), lambda event: event.info["part"])
    streamed = [[*events] for _, events in by_part]
    assert ["".join(event.text for event in events) for events in streamed[::2]] == result.texts
    assert [events[-1].picture for events in streamed[1::2]] == result.files
    assert [event.info["part"] for event in heard(request, "preview")] == [1, 3, 5]

    rounds, timings = result.info["rounds"], result.info["timings_ms"]
    assert [each["parts"] for each in rounds] == [[0, 1], [2, 3], [4, 5]]
    for phase in "prefill", "decode", "denoise", "preview", "vae":
        assert all(each["timings_ms"][phase] > 0 for each in rounds)
        assert sum(each["timings_ms"][phase] for each in rounds) == pytest.approx(timings[phase], abs=0.02)
    rig.assert_idle()


@pytest.mark.parametrize("ending", [{"draw_marker": "never written"}, {"stop": "\ufffd"}])
def test_an_answer_without_a_picture_computes_no_guidance(rig, ending):
    result = rig.start({**INTERLEAVED, **ending, "negative_prompt": "blurry"}).result()
    assert result.info["parts"] == ["text"]
    assert result.info["finish_reason"] == ("stop" if "stop" in ending else "length")
    assert [bool(job.decoding) for job in rig.stages.ar.jobs] == [False, True]  # the prompt, then the text
    assert [span["branches"] for span in result.info["spans"]] == [["gen"]] * 3
    assert result.info["rounds"][0]["branches"] == result.info["branches"] != {}
    rig.assert_idle()


def test_fewer_pictures_give_the_same_beginning_and_texts_do_not_share_their_draws(rig):
    whole, shorter = (rig.start({**INTERLEAVED, "max_pictures": count}).result() for count in (3, 2))
    assert shorter.contents == whole.contents[:4]
    first_draws = [job.decoding.first_draw for job in rig.stages.ar.jobs if job.decoding]
    assert first_draws[:3] == [0, 13, 26]


def test_the_system_turn_is_kept_exactly(rig):
    system = "\n  Think, and draw. \r\n\n"
    rig.answer({**INTERLEAVED, "messages": json.dumps([{"role": "system", "content": system}])})
    assert rig.coordinator._planner.tokenizer.decode(rig.stages.ar.jobs[0].ids[1:-1]) == system


def test_an_adapter_draws_and_reads_every_picture(make_rig, small_checkpoint, tmp_path):
    rig = make_rig(lora=f"ink={Trained(small_checkpoint).save(tmp_path / 'ink')}")
    rig.answer({**INTERLEAVED, "lora": "ink", "max_pictures": 2})
    assert [bool(job.lora) for job in rig.stages.dit.jobs] == [True, False, True] * 2


def test_each_sample_has_the_bytes_of_its_own_seed(rig):
    request = rig.start(INTERLEAVED, samples=2)
    request.ending()
    samples = {each.info["seed"]: each for each in request.samples()}
    assert len(samples) == 2
    for seed, sample in samples.items():
        assert sample.contents == rig.start({**INTERLEAVED, "seed": seed}).result().contents


@pytest.mark.parametrize("limit", [{"kv_cache_tokens": 320}, {"kv_store_bytes": 400_000}, {}], ids=str)
@pytest.mark.parametrize("asked", [{"max_pictures": 2**31 - 1}, {"max_tokens": 2**31 - 1}], ids=str)
def test_a_refusal_names_exactly_what_would_fit(make_rig, limit, asked):
    rig, ((name, _),) = make_rig(**limit), asked.items()
    with pytest.raises(InvalidArgument, match=r"^invalid_argument: max_pictures is") as refusal:
        rig.answer(INTERLEAVED | asked)
    most = int(re.search(rf"; {name} (\d+) would fit", str(refusal.value))[1])
    with pytest.raises(InvalidArgument, match=f"{next(iter(limit), 'context length')}.* {name} {most}"):
        rig.answer({**INTERLEAVED, name: most + 1})
    assert not rig.stages.ar.jobs + rig.stages.dit.jobs
    rig.answer({**INTERLEAVED, name: most, "stop": "\ufffd"})
    rig.assert_idle()


def test_the_lease_covers_the_longest_answer_and_little_more(make_rig):
    rig, readings = make_rig(span_cache_bytes=0), []
    release = rig.store.release

    def read_and_release(key):
        held = sum(file.stat().st_size for file in rig.folder.iterdir())
        readings.append((held, rig.metrics.values["kv_leased_bytes"]))
        release(key)

    rig.store.release = read_and_release
    assert len(rig.start({**INTERLEAVED, "ignore_eos": True}).result().files) == 3
    held, lease = max(readings)
    assert lease - 3 * INTERLEAVED["max_tokens"] * small.TOKEN_BYTES <= held <= lease


def test_texts_that_would_grow_when_tokenised_again_are_read_whole_in_the_tightest_pool(make_rig, uncached):
    inputs = {**INTERLEAVED, "ignore_eos": True, "max_tokens": 57}
    rig = make_rig(kv_cache_tokens=320)
    with pytest.raises(InvalidArgument, match="max_tokens 57"):
        rig.answer({**inputs, "max_tokens": 58})
    result = rig.start(inputs).result()
    assert len(rig.coordinator._planner.tokenizer.encode(result.texts[0])) > 57
    assert Bytes.of(result) == uncached(inputs)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"think": True}, "think must be off"),
        ({"kv_transfer_criteria": "prefill_finished"}, "must be special_token"),
        ({"kv_transfer_token": "a"}, "kv_transfer_token is 'a'"),
        ({"draw_marker": ""}, "draw_marker is ''"),
        ({"max_pictures": 0}, "max_pictures is 0"),
    ],
)
def test_what_does_not_apply_is_refused(small_pipeline, inputs, cause):
    with pytest.raises(InvalidArgument, match=cause):
        small_pipeline.generate(**INTERLEAVED | inputs)


@pytest.mark.parametrize("kind", [ImageSpanJob, TextJob, DenoiseJob])
@pytest.mark.parametrize("error", [Cancelled, Timeout, StageFailed])
def test_a_later_round_ends_by_name_and_leaves_nothing(rig, kind, error):
    stage, name = (rig.ar, "ar") if kind is TextJob else (rig.dit, "dit")
    submit, held = stage.submit, []

    def hold_in_round_two(job, emit):
        is_later = len(rig.stages.dit.jobs) > 3
        held.append((job, emit)) if is_later and isinstance(job, kind) else submit(job, emit)

    stage.submit = hold_in_round_two
    request = rig.start(INTERLEAVED)
    wait_until(lambda: held)
    ((job, emit),) = held
    if error is StageFailed:
        emit(Failed.of(job.id, StageFailed(f"{name}: its process died")))
    elif error is Cancelled:
        rig.coordinator.abort(request.id)
    else:
        (context,) = rig.coordinator._contexts.values()
        context.deadline = 0
        context.grant_lease()  # which only wakes it
    with pytest.raises(error, match="cancelled" if error is Cancelled else f": {name}: "):
        request.result()
    assert len(heard(request, "image")) == 1
    submit(job, emit)  # the stage hears of it too late
    join_transfers()
    rig.assert_idle()
    assert not len(rig.coordinator._admission.pictures)


def test_running_again_after_a_loss_repeats_no_part(rig, uncached):
    rig.answer(INTERLEAVED)
    rig.stages.dit.jobs.clear()
    submit, losses = rig.dit.submit, [StageFailed("dit: missing KV", Reason.KV_LOST)]
    rig.dit.submit = lambda job, emit: (
        emit(Failed.of(job.id, losses.pop())) if losses and draws(rig) == 2 else submit(job, emit)
    )
    request = rig.start(INTERLEAVED)
    result = request.result()
    assert (draws(rig), Bytes.of(result)) == (5, uncached(INTERLEAVED))
    assert [event.picture for event in heard(request, "image")] == result.files
    assert "".join(event.text for event in heard(request, "text")) == result.text
    rig.assert_idle()


def test_an_answer_is_in_the_queue_of_pictures_only_while_it_has_one_to_draw(rig):
    writing = rig.gate(rig.runner, "run", makes_draw(INTERLEAVED["max_tokens"] + 3))  # in the second text
    request = rig.start({**INTERLEAVED, "max_pictures": 2})
    writing.wait()
    other = rig.start({**ENDLESS_PICTURE, "priority": 1})
    wait_until(lambda: heard(other, "queued"))
    assert [event.info["position"] for event in heard(other, "queued")] == [0]
    assert rig.coordinator._admission.pictures.order() == [f"{other.id}.0"]
    writing.open()
    wait_until(lambda: len(heard(request, "queued")) > 2)
    rig.coordinator.abort(other.id)
    request.result()
    places = [(event.info["part"], event.info["position"]) for event in heard(request, "queued")]
    assert places[:3] == [(0, 0), (1, 0), (3, 1)]
