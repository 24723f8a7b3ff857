"""Overload, under a clock of the test's own."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulation import STEP_S, Job, Simulation
from triton_omni.dit import scheduler

ALONE_S = 50 * STEP_S
either_way = pytest.mark.parametrize("coordinated", [True, False])


def warm(**options):
    """It has measured one picture."""
    simulation = Simulation(**options)
    simulation.run([Job()])
    simulation.now = 0
    return simulation


def test_equal_pictures_end_in_order_of_arrival():
    jobs = Simulation().run([Job() for _ in range(32)])
    assert [job.ended for job in jobs] == pytest.approx([n * ALONE_S for n in range(1, 33)], rel=0.01)


@either_way
@pytest.mark.parametrize("start", [Simulation, warm])
def test_a_deadline_with_time_for_16_delivers_15(start, coordinated):
    jobs = start(coordinated=coordinated).run([Job(timeout_s=16 * ALONE_S) for _ in range(32)])
    assert [job.delivered for job in jobs[:15]] == [True] * 15
    if start is warm:
        assert {(*job.endings, job.latency) for job in jobs[16:]} == {("refused", 0)}


@either_way
@pytest.mark.parametrize("regular", [True, False])
@pytest.mark.parametrize("deadline", [3, 10])
def test_twice_the_capacity_delivers_nearly_all_of_it_and_refuses_the_rest_at_once(
    coordinated, regular, deadline
):
    dice, arrivals = random.Random(1), [0]
    while len(arrivals) < 200:
        arrivals.append(arrivals[-1] + ALONE_S * (0.5 if regular else dice.expovariate(2)))
    simulation = Simulation(coordinated=coordinated, noise=0.3)
    jobs = simulation.run([Job(at, timeout_s=deadline * ALONE_S) for at in arrivals])
    assert sum(job.delivered for job in jobs) * ALONE_S >= 0.85 * simulation.now
    lost = [job for job in jobs if not job.delivered]
    assert sum(job.endings == ["refused"] and not job.latency for job in lost) >= 0.85 * len(lost)


@either_way
def test_a_wrong_estimate_refuses_nothing_on_an_idle_server(coordinated):
    simulation = Simulation(coordinated=coordinated)
    *_, job = simulation.run([Job(turn_s=100), Job(10_000, timeout_s=2 * ALONE_S)])
    assert job.delivered


@pytest.mark.parametrize(("calls", "refused"), [(["", ""], "1"), (["a", "a"], ""), (["a", "a", "b"], "2")])
def test_a_wrong_estimate_spares_the_call_that_found_the_stage_idle(calls, refused):
    stage, work, decisions = scheduler.DitScheduler(), Job().work, []
    stage._pictures.costs.record(work, 100, 0)
    for number, call in enumerate(calls):
        stage.add_picture(str(number), 60, work, 0, group=call)
        decisions += stage.advance(0)
    assert [each.job_id for each in decisions if isinstance(each, scheduler.Fail)] == list(refused)


def test_a_picture_that_will_time_out_counts_against_others_only_until_then():
    _, job = warm().run([Job(steps=190, timeout_s=ALONE_S / 2), Job(0.1, steps=200, timeout_s=6 * ALONE_S)])
    assert job.delivered


@pytest.mark.parametrize("span_s", [STEP_S / 10, STEP_S, 10 * STEP_S])
def test_image_spans_get_up_to_a_third_of_the_device_beside_a_picture(span_s):
    simulation, spans = Simulation(), []
    picture = simulation.add(Job(1, steps=200))

    def ask(_=None):
        if not picture.endings:
            spans.append(simulation.add(Job(simulation.now, steps=0, turn_s=span_s, then=ask)))

    for _ in range(8):
        ask()
    simulation.run()
    assert 1.3 <= picture.latency / (4 * ALONE_S) <= 1.6
    assert max(span.latency for span in spans) <= 8 * 4 * span_s + 2 * max(STEP_S, span_s)


def test_a_small_picture_passes_large_ones_whenever_it_comes():
    large = [Job(steps=1000) for _ in range(4)]
    small = [Job(at, steps=10) for at in range(1, 160, 3)]
    Simulation().run(large + small)
    assert max(job.latency for job in small) <= 6 * 11 * STEP_S  # about as if all took turns
    assert [job.ended for job in large] == sorted(job.ended for job in large)


def test_endless_small_pictures_do_not_starve_a_large_one():
    simulation = Simulation()
    large = simulation.add(Job(steps=1000))

    def draw(_=None):
        if not large.endings:
            simulation.add(Job(simulation.now, steps=10, then=draw))

    for _ in range(3):
        draw()
    simulation.run()
    assert large.latency <= 7 * 1000 * STEP_S


def test_priority_passes_the_queue_and_the_lowest_is_still_served():
    queue, first, last = [Job() for _ in range(10)], Job(1, priority=1), Job(priority=5)
    Simulation().run([last, *queue, first])
    assert first.latency <= 1.1 * ALONE_S
    assert last.delivered
    assert sum(job.ended < last.ended for job in [first, *queue]) == 8  # which raise it to the default


def keep_drawing(simulation, clients, until, **picture):
    """Each client sends its next picture when it has the last. Return the list of them all."""
    sent = []

    def draw(_=None):
        if not until.endings and len(sent) < 1000:
            sent.append(simulation.add(Job(simulation.now, then=draw, **picture)))

    for _ in range(clients):
        draw()
    return sent


@either_way
@pytest.mark.parametrize("clients", [2, 8])
def test_a_stream_of_urgent_pictures_passes_an_ordinary_one_at_most_eight_times(clients, coordinated):
    simulation = Simulation(coordinated=coordinated)
    ordinary = simulation.add(Job(steps=10))
    urgent = keep_drawing(simulation, clients, ordinary, steps=10, priority=1)
    simulation.run()
    assert sum(job.ended < ordinary.ended for job in urgent) == 8


@pytest.mark.parametrize(("steps", "urgent_steps"), [(100, 10), (10, 100)])
def test_urgent_pictures_of_another_size_starve_nobody(steps, urgent_steps):
    simulation = Simulation()
    ordinary = simulation.add(Job(steps=steps))
    keep_drawing(simulation, 3, ordinary, steps=urgent_steps, priority=1)
    simulation.run()
    # Eight pass by their rank. Then it fares as among its equals.
    assert ordinary.latency <= (8 * urgent_steps + 7 * steps) * STEP_S


def test_a_rare_urgent_picture_passes_a_queue_that_is_always_long():
    simulation = Simulation()
    urgent = [simulation.add(Job(at * ALONE_S, priority=1)) for at in range(10, 100, 10)]
    keep_drawing(simulation, 16, urgent[-1])
    simulation.run()
    assert max(job.latency for job in urgent) <= 1.1 * ALONE_S


@pytest.mark.parametrize("seed", range(20))
def test_no_picture_is_passed_more_often_than_the_bound_for_its_priority(seed):
    dice, arrivals = random.Random(seed), [0]
    while len(arrivals) < 60:
        arrivals.append(arrivals[-1] + 5 * STEP_S * dice.expovariate(1.5))
    jobs = [Job(at, steps=5, priority=dice.choice([1, 1, dice.randrange(6)])) for at in arrivals]
    for number, job in enumerate(Simulation(noise=0.3, seed=seed).run(jobs)):
        assert job.delivered
        assert sum(later.ended < job.ended for later in jobs[number:]) <= 4 * ((job.priority or 3) - 1)


JOBS = st.builds(
    Job,
    arrives=st.floats(0, 3),
    steps=st.sampled_from([0, 0, 1, 3, 20, 60]),
    timeout_s=st.sampled_from([0, 0.05, 1, 1e9, 1e9]),
    priority=st.integers(0, 5),
    tokens=st.sampled_from([1, scheduler.HELD_TOKENS // 2, 2 * scheduler.HELD_TOKENS]),
    aborted_at=st.none() | st.floats(0, 5),
)


@settings(max_examples=150)
@given(st.lists(JOBS, max_size=12), st.booleans())
def test_every_job_ends_once_within_the_memory_and_none_starves(jobs, coordinated):
    simulation = Simulation(coordinated=coordinated, noise=0.5)

    def within_the_memory():
        started = [job for job in simulation.scheduler._jobs.values() if job.phase.name != "WAITING"]
        held = [job.tokens for job in started if job.tokens]
        assert len(held) == 1 or sum(held) <= scheduler.HELD_TOKENS
        assert sum(job.work is None for job in started) <= scheduler.STARTED_JOBS

    for job in simulation.run(jobs, within_the_memory):
        assert len(job.endings) == 1
        assert job.delivered or job.timeout_s < 1e9 or job.aborted_at is not None
        assert job.turns == job.steps + 1 if job.delivered else job.turns <= job.steps + 1
    assert not simulation.scheduler._jobs
    assert not simulation.scheduler._pictures


@pytest.mark.parametrize(("held_tokens", "started"), [(None, 4), (1 << 16, 2), (100, 1)])
def test_less_room_for_pictures_starts_fewer_image_spans(held_tokens, started):
    own = scheduler.DitScheduler(held_tokens)
    for number in range(6):
        own.add_span(str(number), 100)
    assert len(own.advance(0)) == started
