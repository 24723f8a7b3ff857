"""What a neighbour on the network can reach."""

import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import yaml

from tests.cluster.remote_store import RemoteStore, opened
from tests.support.install import ROOT
from tests.support.namespaces import Master, Network
from tests.support.routes import post
from tests.support.server import START_S, Ports, Server, run_command, wait_until
from tests.support.store_contract import DATA
from triton_omni.serving.launcher.installation import find_tritonserver

KEY = "key-of-the-routes"
CHAT = {"model": "bagel", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}


def listening(host):
    lines = host.run("ss", "--listening", "--tcp", "--numeric", "--no-header").splitlines()
    return {int(line.split()[3].rpartition(":")[2]) for line in lines}


def reachable(host, neighbour):
    def answers(port):
        with socket.socket() as probe:
            probe.settimeout(10)
            return probe.connect_ex((host.address, port)) == 0

    return {port for port in listening(host) if neighbour.call(answers, port)}


def entered(host, *arguments, **variables):
    """Start a server as the images start it, with an API key."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "TRITON_OMNI_API_KEY": KEY, **variables}
    command = ["bash", ROOT / "docker/entrypoint.sh"]
    return Server(*arguments, command=command, wrapper=host.wrapper, ports=Ports(), env=environment)


def test_with_an_api_key_a_neighbour_reaches_no_model_without_it():
    command = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]["demo"]["command"]
    with Network() as network:
        composed, named, neighbour = map(network.host, ("composed", "named", "neighbour"))
        # With this variable, Triton by itself would open another port on every address.
        vertex = {"AIP_MODE": "PREDICTION", "AIP_HTTP_PORT": "9000"}
        first = entered(composed, *shlex.split(command))
        second = entered(named, "--host", named.address, "--openai-port=8080", **vertex)
        with first, second:
            assert reachable(composed, neighbour) == {8080, 8002}
            assert reachable(named, neighbour) == {8080}
            for host in composed, named:
                chat = post, f"{host.address}:8080", "/v1/chat/completions", CHAT
                assert neighbour.call(*chat)[0] == 401
                status, body = neighbour.call(*chat, {"Authorization": f"Bearer {KEY}"})
                assert (status, json.loads(body)["object"]) == (200, "chat.completion")
            # What the images' health check, the probes and Prometheus ask.
            assert composed.run(sys.executable, "-m", "triton_omni", "health") == "ok\n"
            assert "triton_omni_requests_waiting" in composed.fetch(8002, "/metrics")


def test_a_plain_tritonserver_loads_no_stage_for_the_network_without_the_clusters_key(tmp_path):
    models, triton = tmp_path / "models", find_tritonserver(tmp_path)
    triton.environment.pop("TRITON_OMNI_CLUSTER_KEY", None)
    with Network() as network:
        host = network.host("dit")
        flags = "--stages=dit", f"--mooncake-master={Master(host).address}"
        assert run_command("repository", "--out", models, *flags).returncode == 0
        # Without the flags that `repository` printed, Triton listens on every address.
        command = *triton.command, f"--model-repository={models}", "--disable-auto-complete-config"
        with (log := tmp_path / "log").open("w") as file:
            server = host.start(*command, env=triton.environment, stdout=file, stderr=subprocess.STDOUT)
        wait_until(lambda: server.poll() is not None or 8001 in listening(host), START_S, "start or end")
        assert server.poll() == 1
    assert "its gRPC port is on 0.0.0.0; set TRITON_OMNI_CLUSTER_KEY" in log.read_text()


def test_mooncakes_ports_are_closed_to_the_network_when_its_master_is_on_loopback():
    with Network() as network:
        host, neighbour = network.host("single"), network.host("neighbour")
        master = Master(host, "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1")
        on_loopback = {"mooncake_master": f"127.0.0.1:{master.RPC_PORT}"}
        owner, stage = opened(
            *(RemoteStore(host, master, owner=is_owner, **on_loopback) for is_owner in (True, False))
        )
        assert stage.get(stage.put(owner.open_key(), DATA)).tobytes() == DATA
        assert len(listening(host)) == 6  # two for the master, and two for each client
        assert reachable(host, neighbour) == set()
