"""`--dit-device` twice."""

import os
import shutil
import signal

import psutil
import pytest

from tests.support.calls import ROUTES, Bytes, Call
from tests.support.footprint import entries
from tests.support.server import START_S, Server, wait_until
from tests.support.workload import EDIT, ENDLESS_FLAGS, PICTURE

REPLICAS, BACKLOG = 'replicas{stage="dit"}', 'requests_waiting{stage="dit"}'
DISPLACED = 'jobs_displaced_total{stage="dit"}'
SLOW = {**PICTURE, "num_inference_steps": 60}


@pytest.fixture(scope="module")
def checkpoint(small_checkpoint, tmp_path_factory):
    return shutil.copytree(small_checkpoint, tmp_path_factory.mktemp("replicas") / "weights")


@pytest.fixture(scope="module")
def server(checkpoint):
    flags = "--dtype", "float32", "--dit-device", "cpu", "--dit-device", "cpu", "--span-cache-bytes", 0
    # Sleeping threads give the same bytes as spinning ones, and leave the cores to the other replica.
    environment = {**os.environ, "OMP_WAIT_POLICY": "passive"}
    with Server("--model", checkpoint, *flags, *ENDLESS_FLAGS, env=environment) as server:
        folder = server.run_folder
        server.client.check_health()
        wait_until(lambda: server.metrics()[REPLICAS] == 2)
        yield server
    assert server.process.returncode == 0
    assert entries(folder) == []


def test_replicas_give_the_same_bytes_and_are_counted_and_checked(server, small_pipeline):
    expected = Bytes.of(small_pipeline.generate(**EDIT, return_latent=True))
    assert Call(server, "sse", EDIT).result() == expected
    assert server.metrics()['kv_transfers_total{direction="save"}'] == 4  # two are the replicas'
    assert server.metrics()['kv_transfers_total{direction="load"}'] == 4  # as one replica had all three jobs
    for replica in ("dit-0", "dit-1"):
        assert f"passed its self-check with {replica} on cpu" in server.log


def test_replicas_open_no_port(server):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    sockets = [socket for process in processes for socket in process.net_connections()]
    ports = {socket.laddr.port for socket in sockets if socket.status == psutil.CONN_LISTEN}
    assert ports == {server.http_port, server.grpc_port, server.metrics_port}


def test_the_backlog_is_the_pictures_that_share_a_replica(server):
    calls = [Call(server, "sse", {**PICTURE, "num_inference_steps": 1_000_000}) for _ in range(5)]
    wait_until(lambda: server.metrics()[BACKLOG] == 3)
    for call in calls:
        call.cancel()
    wait_until(lambda: server.metrics()[BACKLOG] == 0)
    server.wait_until_idle()


def test_killing_a_replica_fails_no_request_and_restarts_it_alone(server, small_pipeline):
    expected = Bytes.of(small_pipeline.generate(**SLOW, return_latent=True))
    victim, coordinator, folder = (
        server.stub("bagel_dit"),
        server.stub("bagel_coordinator"),
        server.run_folder,
    )
    files = len(entries(folder))
    victim.send_signal(signal.SIGSTOP)  # so that its share is still with it when it dies
    calls = [Call(server, route, SLOW) for route in ROUTES]
    wait_until(lambda: any("step" in call.events or call.done() for call in calls))
    victim.kill()
    assert [call.result() for call in calls] == [expected] * len(calls)
    assert server.metrics()[DISPLACED] > 0
    server.client.check_health()

    wait_until(lambda: server.metrics()[REPLICAS] == 2, 90)
    assert [call.result() for call in [Call(server, route, SLOW) for route in ROUTES[:2]]] == [expected] * 2
    assert server.stub("bagel_coordinator") == coordinator
    server.wait_until_idle()
    assert len(entries(folder)) == files


def test_a_replicas_frozen_triton_is_named_and_started_until_it_works(server, checkpoint):
    coordinator, files = server.stub("bagel_coordinator"), len(entries(server.run_folder))
    away = checkpoint.rename(checkpoint.with_name("away"))
    try:
        server.stub("bagel_dit").parent().suspend()
        wait_until(lambda: "its tritonserver process has died or stopped answering" in server.log, 60)
        wait_until(lambda: "did not restart; trying again in 1 s" in server.log, START_S)
        wait_until(lambda: server.metrics()[REPLICAS] == 1)
    finally:
        away.rename(checkpoint)
    wait_until(lambda: server.metrics()[REPLICAS] == 2, START_S)
    assert server.stub("bagel_coordinator") == coordinator
    server.wait_until_idle()
    assert len(entries(server.run_folder)) == files
