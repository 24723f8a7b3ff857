"""A store that is down is not tried again for a job that has ended."""

from tests.support.jobs import picture_job
from tests.support.rig import Started
from tests.support.server import wait_until
from tests.support.store_outage import take_down
from tests.support.workload import EDIT


def test_an_aborted_picture_stops_loading_and_gives_up_its_room(rig):
    prefix = (rig.text(range(20), publish=True).ending().ticket,)
    job = picture_job(rig.store.open_key(), prefix)
    with take_down(rig.store, "get") as outage:
        Started(rig.dit, job)
        outage.wait_for_a_try()
        rig.dit.abort(job.id)
        assert outage.outcome() == "the KV store failed: the copy was abandoned"
    wait_until(lambda: not rig.dit._tasks)
    assert rig.metrics.values["kv_transfer_failures_total:load"] == 0


def test_a_cancelled_request_stops_storing_its_source(rig):
    with take_down(rig.store, "put") as outage:
        request = rig.start(EDIT)
        outage.wait_for_a_try()
        rig.coordinator.abort(request.id)
        assert outage.outcome() == "the KV store failed: the copy was abandoned"
        assert request.error_text() == "cancelled: the request was cancelled"
