import random
from contextlib import nullcontext

import pytest

from triton_omni import Overloaded
from triton_omni.coordinator.admission import Admission
from triton_omni.jobs.costs import Work


def test_a_small_reservation_does_not_overtake_a_large_one():
    admission = Admission(max_requests=3, max_image_requests=3, store_bytes=10)
    for name in ("first", "large", "small"):
        admission.admit([name], draws=True)
    assert admission.reserve("first", 5) == ["first"]
    assert admission.reserve("large", 10) == admission.reserve("small", 1) == []
    assert admission.leave("first") == ["large"]
    assert admission.leave("large") == ["small"]


WORK = Work(16, 10, 50, 50)


def test_samples_are_admitted_whole_or_refused_whole():
    admission = Admission(64, 32, 1)
    for request in range(3):
        admission.admit([f"{request}.{sample}" for sample in range(10)], True)
    with pytest.raises(Overloaded, match="max_image_requests"):
        admission.admit(["a", "b", "c"], True)
    admission.admit(["a", "b"], True)
    with pytest.raises(Overloaded, match="max_requests"):
        admission.admit(list(map(str, range(33))), False)
    assert admission.in_flight == 32


@pytest.mark.parametrize(("samples", "replicas", "fits"), [(4, 1, True), (5, 1, False), (5, 2, True)])
def test_all_of_a_requests_pictures_must_make_its_deadline(samples, replicas, fits):
    admission = Admission(64, 32, 1)
    admission.pictures.costs.record(WORK, 1, 0)
    admission.queue_pictures(["a", "b"], WORK, 0, 1e9, 0)
    with nullcontext() if fits else pytest.raises(Overloaded, match=r"take 7.51 s .* leaves 6.5 s"):
        admission.queue_pictures(list(map(str, range(samples))), WORK, 0, 6.5, 0, replicas)
    assert len(admission.pictures) == 2 + fits * samples


def most_passes(priority):
    """The bound in docs/overload.md."""
    return 4 * ((priority or 3) - 1)


@pytest.mark.parametrize(("urgent", "passes"), [(1, 8), (2, 4), (3, 0)])
def test_priority_passes_a_bounded_number_of_those_that_wait_for_the_store(urgent, passes):
    admission, served = Admission(1000, 1000, 1), []
    for name, priority in [("running", 0), ("ordinary", 0), *((str(n), urgent) for n in range(100))]:
        admission.admit([name], True)
        served += admission.reserve(name, 1, priority)
    while admission.waiting:
        served += admission.leave(served[-1])
    assert served.index("ordinary") == 1 + passes


@pytest.mark.parametrize("seed", range(20))
def test_no_request_is_passed_more_often_than_its_bound_in_the_queue_for_the_store(seed):
    dice, admission = random.Random(seed), Admission(1000, 1000, 10)
    priorities, served, holding = [], [], []
    while len(priorities) < 200 or holding:
        if len(priorities) < 200 and (not holding or dice.random() < 0.55):
            name = str(len(priorities))
            priorities.append(dice.choice([1, 1, dice.randrange(6)]))
            admission.admit([name], True)
            granted = admission.reserve(name, dice.randint(1, 10), priorities[-1])
        else:
            granted = admission.leave(holding.pop(dice.randrange(len(holding))))
        holding += granted
        served += map(int, granted)
    assert sorted(served) == list(range(200))
    for place, number in enumerate(served):
        assert sum(other > number for other in served[:place]) <= most_passes(priorities[number])


def test_positions_and_estimates_follow_a_rank_that_has_risen():
    admission = Admission(64, 32, 1)
    admission.pictures.costs.record(WORK, 1, 0)
    admission.queue_pictures(["ordinary"], WORK, 0, 1e9, 0)
    for name in map(str, range(7)):
        admission.admit([name], True)
        admission.queue_pictures([name], WORK, 1, 1.5, 0)  # time for itself alone
        assert admission.positions() == {name: 0, "ordinary": 1}
        admission.pictures.advance(name, WORK.steps)
        admission.leave(name)
    admission.admit(["last"], True)
    admission.queue_pictures(["last"], WORK, 1, 1e9, 0)
    admission.pictures.advance("last", WORK.steps)
    admission.leave("last")
    with pytest.raises(Overloaded, match=r"it could take 2.36 s"):
        admission.queue_pictures(["hurried"], WORK, 1, 1.5, 0)
    admission.queue_pictures(["patient"], WORK, 1, 1e9, 0)
    assert admission.positions() == {"ordinary": 0, "patient": 1}
