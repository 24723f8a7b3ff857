"""A request that has ended leaves no object behind. Resident memory is too noisy to show a small leak."""

import gc
from collections import Counter

import torch

from tests.support import workload
from tests.support.rig import join_transfers
from tests.support.server import wait_until
from triton_omni.jobs.messages import Failed

ROUNDS = 3


def live_objects():
    """Count the tensors and the instances of our own classes."""
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    return Counter(
        {k: n for k, n in kinds.items() if k is torch.Tensor or "triton_omni" in str(k.__module__)}
    )


def test_requests_that_finish_fail_or_are_cancelled_leave_no_object(make_rig, trigger):
    rig, requests = make_rig(span_cache_bytes=0, resident_tokens=0), list(workload.mixed(trigger).values())

    def send_all():
        endless = rig.start(workload.ENDLESS_PICTURE)
        wait_until(lambda: any("step" in getattr(event, "info", ()) for event in endless.events))
        rig.coordinator.abort(endless.id)
        assert isinstance(endless.ending(), Failed)
        assert isinstance(rig.start({**workload.PICTURE, "kv_transfer_token": "a b"}).ending(), Failed)
        for request in list(map(rig.start, requests)):
            request.result()
        join_transfers()
        rig.assert_idle()
        for tap in rig.stages.ar, rig.stages.dit:
            tap.jobs.clear()
            tap.events.clear()

    send_all()  # which fills what is made once for each shape
    before = live_objects()
    for _ in range(ROUNDS):
        send_all()
    # A thread may hold its last job, but a leak grows with every round.
    assert {kind: count for kind, count in (live_objects() - before).items() if count >= ROUNDS} == {}
