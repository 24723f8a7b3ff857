"""`timings_ms` counts each job's time once, however the job ends."""

import pytest

from tests.support.workload import CHAT
from triton_omni.jobs.messages import Progress

LONGER_CHAT = {**CHAT, "max_tokens": 60}


def test_a_stop_string_keeps_the_timings(rig):
    (whole := rig.start(LONGER_CHAT)).result()
    pieces = [event.text for event in whole.events if isinstance(event, Progress) and event.text]
    before = dict(rig.metrics.values)
    info = rig.start({**LONGER_CHAT, "stop": ["".join(pieces[5:10])]}).result().info
    assert info["finish_reason"] == "stop"
    for phase in "prefill", "decode":
        assert 0 < info["timings_ms"][phase] < info["timings_ms"]["total"]
        observed = f"stage_latency_seconds:{phase}"
        assert rig.metrics.values[observed] > before[observed]


def test_a_job_that_finishes_is_counted_once(rig):
    timings = rig.start(LONGER_CHAT).result().info["timings_ms"]
    assert timings["decode"] == pytest.approx(1000 * rig.stages.ar.events[-1].seconds["decode"], abs=0.01)
