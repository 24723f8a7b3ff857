import pytest

from triton_omni.dit.guidance import branches_at, schedule
from triton_omni.dit.step_cache import computed_steps
from triton_omni.jobs.costs import StepCosts, Work, count_passes
from triton_omni.jobs.messages import Guidance


@pytest.mark.parametrize("step_cache", [0, 0.5])
@pytest.mark.parametrize(("shift", "interval"), [(3, (0.4, 1)), (1, (0, 1)), (0.2, (0.1, 0.6))])
def test_the_passes_are_those_that_the_stage_runs(shift, interval, step_cache):
    guidance, times = Guidance(4, 2, interval, "global", 0), schedule(201, shift)

    def branches(step):
        return branches_at(times[step], guidance)

    run = sum(len(branches(step)) for step in computed_steps(200, branches, step_cache))
    assert count_passes(200, shift, step_cache, guidance.interval, 3) == pytest.approx(run, rel=0.05)


def test_an_estimate_comes_from_a_shape_no_larger_and_ignores_one_slow_run():
    costs = StepCosts()
    for seconds in 90, 10, 10:
        costs.record(Work(256, 20, 10, 20), seconds, 1)
    costs.record(Work(256, 5000, 10, 20), 40, 2)
    assert costs.seconds(Work(256, 30, 50, 100)) == costs.seconds(Work(4096, 30, 50, 100)) == 51
    assert costs.seconds(Work(256, 9000, 50, 100)) == 202
    assert costs.seconds(Work(16, 30, 50, 100)) == 0
