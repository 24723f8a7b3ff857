"""A stage server that is a group of ranks, on a host that has an address besides loopback."""

from functools import partial

from tests.cluster.hosts import HostedServer
from tests.support import reference, rollouts
from tests.support.adapters import Trained
from tests.support.namespaces import Master, Network
from tests.support.plain import PlainBagel
from tests.support.ranks import followers, group_flags, has_ended
from tests.support.server import START_S, wait_until
from tests.support.workload import PICTURE


def test_a_stage_server_splits_pictures_on_loopback_and_outlasts_a_lost_rank(tmp_path):
    uploads, trained = ("--max-adapter-bytes", "1MB"), Trained(reference.CHECKPOINT)
    with Network() as network:
        master, host = Master(network.host("master")), network.host("dit")
        dit = HostedServer(host, master, "--stages", "dit", *group_flags(2), *uploads)
        front = HostedServer(
            network.host("front"), master, "--dit-url", dit.grpc, "--span-cache-bytes", 0, *uploads
        )
        with dit, front:
            front.wait_for_replicas(1)
            result = front.host.call(front.client.generate, **reference.request("edit"))
            reference.assert_matches("edit", result, "float32")
            front.host.call(front.client.load_adapter, "policy", trained.save(tmp_path / "adapter"))
            roll_out = partial(front.host.call, front.client.generate, **rollouts.ROLLOUT, lora="policy")
            assert (
                rollouts.distance(PlainBagel(trained.merge(tmp_path / "merged")), rollout := roll_out())
                <= 1e-5
            )
            expected, (lost,) = front.call(PICTURE).result(), followers(dit.process.pid)
            sockets = host.run("ss", "--all", "--tcp", "--udp", "--numeric", "--processes").splitlines()
            ends = [line.split()[4:6] for line in sockets if f"pid={lost.pid}," in line]
            assert {end.rpartition(":")[0] for pair in ends for end in pair} - {"0.0.0.0"} == {"127.0.0.1"}
            assert {own.rpartition(":")[0] for own, _ in ends} == {"127.0.0.1"}

            call = front.call({**PICTURE, "num_inference_steps": 200}).wait_for("step")
            lost.kill()
            assert "rank 1 on cpu died (Killed)" in wait_until(dit.sickness)
            # The job waits a few seconds for a replica, in which a quick machine has the group back.
            assert call.error() is None or "rank 1 on cpu died (Killed)" in str(call.error())
            wait_until(lambda: not (dit.sickness() or front.sickness()), START_S, "the group's return")
            assert front.call(PICTURE).result() == expected
            assert rollouts.as_bytes(roll_out()) == rollouts.as_bytes(rollout)
            front.host.call(front.client.unload_adapter, "policy")
            assert front.metrics()['jobs_displaced_total{stage="dit"}'] == 1
            for server in front, dit:
                server.wait_until_idle()
            master.wait_until_empty()
            (last,) = followers(dit.process.pid)
        assert (dit.process.returncode, has_ended(last)) == (0, True)
