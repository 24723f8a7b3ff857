from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_omni import Overloaded
from triton_omni.coordinator.admission import Admission
from triton_omni.runtime.costs import Work
from triton_omni.runtime.jobs import CallInfo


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


def test_priority_passes_a_bounded_number_of_those_that_wait_for_the_store():
    admission, served = Admission(1000, 1000, 1), []
    for name, priority in [("running", 0), ("ordinary", 0), *((str(n), 2) for n in range(100))]:
        admission.admit(name, True)
        served += admission.reserve(name, 1, priority)
    while admission.waiting:
        served += admission.leave(served[-1])
    assert served.index("ordinary") in (64, 65)
