"""A request for several seeds, as OpenAI's `n` makes."""

import threading

import pytest

from tests.support.calls import Bytes
from tests.support.server import wait_until
from tests.support.workload import EDIT, ENDLESS_PICTURE, PICTURE, ROOM_FOR_ONE_EDIT, THINKING_EDIT
from triton_omni.api.errors import Cancelled, Overloaded, StageFailed
from triton_omni.jobs.messages import DenoiseJob, Ending, Failed


def results(request):
    request.result()
    samples = request.samples()
    return sorted(samples, key=lambda result: result.info["sample"])


def test_sample_i_has_the_bytes_of_seed_plus_i(rig):
    inputs = {**THINKING_EDIT, "temperature": 1}
    request = rig.start(inputs, samples=3)
    assert list(map(Bytes.of, results(request))) == [
        rig.answer({**inputs, "seed": seed}) for seed in (2, 3, 4)
    ]
    assert [isinstance(event, Ending) for event in request.events].count(True) == 1
    rig.assert_idle()


def test_random_seeds_follow_each_other_and_the_source_is_read_once(rig, monkeypatch):
    decode, reads = rig.coordinator.decoder.decode, []
    monkeypatch.setattr(rig.coordinator.decoder, "decode", lambda *given: reads.append(1) or decode(*given))
    for count in 1, 2:  # the second time, only its size is known
        first, *others = (
            result.info["seed"] for result in results(rig.start({**EDIT, "seed": -1}, samples=3))
        )
        assert (others, len(reads)) == ([first + 1, first + 2], count)


def test_samples_take_turns_in_a_store_that_holds_one(make_rig):
    rig = make_rig(kv_store_bytes=ROOM_FOR_ONE_EDIT)
    assert len({result.image_bytes for result in results(rig.start(EDIT, samples=3))}) == 3
    rig.assert_idle()


def test_one_failure_ends_the_other_samples(rig, monkeypatch):
    submit = rig.stages.dit.submit

    def fail_the_last(job, emit):
        if isinstance(job, DenoiseJob) and job.request_id.endswith("-2"):
            emit(Failed.of(job.id, StageFailed("dit: it broke")))
        else:
            submit(job, emit)

    monkeypatch.setattr(rig.stages.dit, "submit", fail_the_last)
    with pytest.raises(StageFailed, match="it broke"):
        rig.start(ENDLESS_PICTURE, samples=3).result()
    assert rig.metrics.values["requests_in_flight"] == 0
    rig.assert_idle()


def test_cancelling_ends_samples_that_run_and_samples_that_wait(make_rig):
    rig = make_rig(kv_store_bytes=ROOM_FOR_ONE_EDIT)
    request = rig.start(ENDLESS_PICTURE, samples=3)
    wait_until(lambda: any(event.info["event"] == "step" for event in request.events))
    assert rig.metrics.values["requests_waiting:store"] == 2
    rig.coordinator.abort(request.id)
    with pytest.raises(Cancelled):
        request.result()
    rig.assert_idle()


def test_a_sample_without_a_thread_ends_those_that_have_one(rig, monkeypatch):
    start = threading.Thread.start

    def scarce(thread):
        if thread.name.endswith(".1"):
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", scarce)
        request = rig.start(PICTURE, samples=3)
        with pytest.raises(Overloaded, match="no thread to spare"):
            request.result()
    assert len(request.events) == 1  # a stream that had begun could not have a status of 503
    rig.assert_idle()
