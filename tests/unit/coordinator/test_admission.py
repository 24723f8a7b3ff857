import random
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_omni import Overloaded
from triton_omni.coordinator.admission import Admission
from triton_omni.jobs.costs import Work
from triton_omni.jobs.messages import CallInfo


def test_a_small_reservation_does_not_overtake_a_large_one():
    admission = Admission(max_requests=3, max_image_requests=3, store_bytes=10)
    for name in ("first", "large", "small"):
        admission.admit(name, draws=True)
    assert admission.reserve("first", 5) == ["first"]
    assert admission.reserve("large", 10) == admission.reserve("small", 1) == []
    assert admission.leave("first") == ["large"]
    assert admission.leave("large") == ["small"]


WORK = Work(16, 10, 50, 50)


def admitted(admission, name, call, now=0):
    try:
        admission.admit(name, True, call, now)
    except Overloaded:
        return False
    return True


@given(st.permutations(range(8 * 10)))
def test_a_call_is_admitted_whole_or_refused_whole(order):
    admission, heard = Admission(64, 32, 1), {call: [] for call in range(8)}
    for number in order:
        if all(earlier := heard[call := number % 8]):  # a refused call sends no more
            earlier.append(admitted(admission, str(number), CallInfo(str(call), 0 if earlier else 9)))
    assert sorted(heard.values()) == [[False]] * 5 + [[True] * 10] * 3
    assert admission.in_flight == 30


@pytest.mark.parametrize("end", ["failure", "expiry"])
def test_places_that_nobody_comes_for_are_freed(end):
    admission = Admission(4, 4, 1)
    admission.admit("first", True, CallInfo("call", 3))
    admission.queue_picture("first", WORK, 0, 1e9, 0)
    admission.reserve("first", 0)
    assert not admitted(admission, "other", CallInfo(), now=9)
    admission.leave("first", answered=end == "expiry")
    assert admitted(admission, "other", CallInfo("other", 3), now=11 if end == "expiry" else 9)
    assert not admission.pictures


@pytest.mark.parametrize(("followers", "replicas", "fits"), [(3, 1, True), (4, 1, False), (4, 2, True)])
def test_all_of_a_calls_pictures_must_make_its_deadline(followers, replicas, fits):
    admission = Admission(64, 32, 1)
    admission.pictures.costs.record(WORK, 1, 0)
    for name in "ab":
        admission.queue_picture(name, WORK, 0, 1e9, 0)
    admission.admit("first", True, CallInfo("call", followers))
    with nullcontext() if fits else pytest.raises(Overloaded, match=r"take 7.51 s .* leaves 6.5 s"):
        admission.queue_picture("first", WORK, 0, 6.5, 0, replicas)
    assert len(admission.pictures) == 2 + fits * (followers + 1)


def most_passes(priority):
    """The bound in docs/overload.md."""
    return 4 * ((priority or 3) - 1)


@pytest.mark.parametrize(("urgent", "passes"), [(1, 8), (2, 4), (3, 0)])
def test_priority_passes_a_bounded_number_of_those_that_wait_for_the_store(urgent, passes):
    admission, served = Admission(1000, 1000, 1), []
    for name, priority in [("running", 0), ("ordinary", 0), *((str(n), urgent) for n in range(100))]:
        admission.admit(name, True)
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
            admission.admit(name, True)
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
    admission.queue_picture("ordinary", WORK, 0, 1e9, 0)
    for name in map(str, range(7)):
        admission.admit(name, True)
        admission.queue_picture(name, WORK, 1, 1.5, 0)  # time for itself alone
        assert admission.positions() == {name: 0, "ordinary": 1}
        admission.pictures.advance(name, WORK.steps)
        admission.leave(name)
    admission.admit("last", True)
    admission.queue_picture("last", WORK, 1, 1e9, 0)
    admission.pictures.advance("last", WORK.steps)
    admission.leave("last")
    with pytest.raises(Overloaded, match=r"it could take 2.36 s"):
        admission.queue_picture("hurried", WORK, 1, 1.5, 0)
    admission.queue_picture("patient", WORK, 1, 1e9, 0)
    assert admission.positions() == {"ordinary": 0, "patient": 1}
