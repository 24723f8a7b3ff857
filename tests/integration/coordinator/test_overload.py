"""The queue of pictures in the real coordinator and stage."""

import random
import threading

import pytest

from tests.support.calls import Bytes
from tests.support.server import wait_until
from tests.support.workload import CHAT, EDIT, ENDLESS_PICTURE, PICTURE
from triton_omni import Overloaded, RequestError
from triton_omni.jobs.messages import Progress


def positions(request):
    infos = [event.info for event in request.events if isinstance(event, Progress)]
    return [info["position"] for info in infos if info["event"] == "queued"]


def queue(rig, requests):
    """Start them in order, while the stage is held. Return them, and the gate."""
    gate, started = rig.gate(rig.dit, "_step"), []
    for inputs in requests:
        started.append(rig.start(inputs))
        wait_until(lambda: positions(started[-1]))
    return started, gate


def test_a_request_hears_its_place_in_the_queue_as_it_changes(rig):
    (first, second, third, urgent), gate = queue(rig, [PICTURE] * 3 + [{**PICTURE, "priority": 1}])
    assert [positions(each) for each in (first, second, third, urgent)] == [[0, 1], [1, 2], [2, 3], [0]]
    rig.coordinator.abort(second.id)
    wait_until(lambda: positions(third) == [2, 3, 2])
    gate.open()
    third.result()
    events = [event.info["event"] for event in third.events if isinstance(event, Progress)]
    assert events == sorted(events)  # queued, then steps


@pytest.mark.parametrize("seed", range(3))
def test_bytes_do_not_depend_on_the_order_of_the_pictures(rig, seed):
    dice = random.Random(seed)
    requests = [
        {**inputs, "num_inference_steps": steps} for inputs in (PICTURE, EDIT) for steps in (2, 5, 12)
    ]
    dice.shuffle(requests)
    expected = [rig.answer(inputs) for inputs in requests]
    started, gate = queue(rig, [{**inputs, "priority": dice.randrange(6)} for inputs in requests])
    gate.open()
    assert [Bytes.of(request.result()) for request in started] == expected
    rig.assert_idle()


def test_a_picture_that_cannot_make_its_deadline_is_refused_before_it_costs_anything(rig):
    rig.answer(EDIT | {"width": 16, "height": 16})
    hopeless = {**ENDLESS_PICTURE, "timeout_ms": 60_000}
    alone = rig.start(hopeless)  # an estimate may be wrong
    wait_until(lambda: any(isinstance(event, Progress) and "step" in event.info for event in alone.events))
    jobs = len(rig.stages.ar.jobs), len(rig.stages.dit.jobs)
    with pytest.raises(Overloaded, match=r"it could take .* and its deadline leaves"):
        rig.answer(hopeless)
    assert (len(rig.stages.ar.jobs), len(rig.stages.dit.jobs)) == jobs
    assert rig.answer(PICTURE).file


def test_a_wrong_estimate_refuses_no_picture_of_a_call_to_an_idle_server(rig, monkeypatch):
    monkeypatch.setattr("triton_omni.jobs.costs.StepCosts.seconds", lambda *_: 1e9)
    gate, request = rig.gate(rig.dit, "_step"), rig.start(PICTURE, samples=2)
    wait_until(lambda: len(rig.dit._tasks) == 2 or request.ended)
    gate.open()
    assert request.result().image_bytes


@pytest.mark.parametrize("thread", ["request-", "dit-transfer", "ar-transfer"])
def test_a_thread_that_cannot_start_fails_one_request_and_leaks_nothing(make_rig, monkeypatch, thread):
    rig, start = make_rig(max_requests=1), threading.Thread.start

    def scarce(self):
        if self.name.startswith(thread):
            raise RuntimeError("can't start new thread")
        start(self)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", scarce)
        with pytest.raises(RequestError, match="can't start new thread"):
            rig.answer(PICTURE)
    rig.assert_idle()
    assert rig.answer(CHAT).text
    assert rig.answer(PICTURE).file
