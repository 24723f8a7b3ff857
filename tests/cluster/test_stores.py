"""The stores' contract on the real Mooncake: alone, and racing shared memory on one host and on two."""

import pytest

from tests.cluster import inside
from tests.cluster.remote_store import RemoteStore, opened
from tests.support.namespaces import Master, Network
from tests.support.store_contract import Contract, Site


class TestWithMooncake(Contract):
    @pytest.fixture(scope="class", params=["mooncake", "both on one host", "both on two hosts"])
    @staticmethod
    def site(request):
        with Network() as network:
            master, front = Master(network.host("master")), network.host("front")
            flags = {"kv_store": ["mooncake"] if request.param == "mooncake" else ["shm", "mooncake"]}
            if request.param == "both on one host":
                owner, stage = (RemoteStore(front, master, owner=owner, **flags) for owner in (True, False))
            else:
                dit = network.host("dit")
                owner = RemoteStore(front, master, owner=True, dit_url=f"{dit.address}:8001", **flags)
                stage = RemoteStore(dit, master, owner=False, stages="dit", **flags)

            def holdings():
                metrics = master.metrics()
                files = [file for host in network.hosts for file in host.shm.glob("store/*")]
                return len(files) + metrics["master_key_count"] + metrics["master_allocated_bytes"]

            opened(owner, stage)
            yield Site(owner, stage, holdings, lambda: [one.run(inside.settle) for one in (owner, stage)])
