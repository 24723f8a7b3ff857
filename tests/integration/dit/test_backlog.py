"""What the autoscaler reads when fronts share a DiT server."""

from contextlib import closing
from types import SimpleNamespace

from tests.support.rig import Readings, Started
from tests.support.server import wait_until
from tests.support.workload import ENDLESS_PICTURE
from tests.unit.deployment.test_split_files import AUTOSCALED
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.coordinator.coordinator import Coordinator
from triton_omni.coordinator.generation import Stages
from triton_omni.jobs import intake
from triton_omni.jobs.messages import RequestJob
from triton_omni.rpc.cluster.replica_pool import ReplicaPool


def test_the_autoscaler_sees_the_job_that_waits_behind_another_fronts(rig, small_checkpoint):
    replica = SimpleNamespace(
        name="only", submit=rig.dit.submit, abort=rig.dit.abort, unavailable=None, other_jobs=0
    )
    inputs = {name: value for name, value in ENDLESS_PICTURE.items() if name != "images"}
    readings = {"front": [Readings(), Readings()], "dit": [rig.metrics]}
    for index, metrics in enumerate(readings["front"]):
        pool = rig.enter_context(closing(ReplicaPool("dit", lambda: {"only": replica}, metrics)))
        stages = Stages(rig.ar, pool, rig.store)
        front = Coordinator(Checkpoint(small_checkpoint), stages, rig.settings, 1 << 30, metrics, rig.folder)
        rig.callback(front.close)
        payload = intake.make_payload(inputs, [], rig.settings)
        Started(front, RequestJob(id=f"request-{index}", request_id="", payload=payload))

    labels = AUTOSCALED["selector"]["matchLabels"]
    series = f"{AUTOSCALED['name'].removeprefix('triton_omni_')}:{labels['stage']}"
    wait_until(lambda: sum(each.values[series] for each in readings[labels["component"]]) == 1)
    assert [each.values[series] for each in readings["front"]] == [0, 0]
