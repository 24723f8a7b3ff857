"""`--dit-device` twice."""

import signal

import psutil

from tests.support.calls import ROUTES, Bytes, Call
from tests.support.footprint import entries
from tests.support.server import START_S, wait_until
from tests.support.workload import EDIT, PICTURE

REPLICAS, BACKLOG = 'replicas{stage="dit"}', 'requests_waiting{stage="dit"}'
DISPLACED = 'jobs_displaced_total{stage="dit"}'
SLOW = {**PICTURE, "num_inference_steps": 60}


def test_replicas_give_the_same_bytes_and_are_counted_and_checked(server, small_pipeline):
    expected = Bytes.of(small_pipeline.generate(**EDIT, return_latent=True))
    before = server.metrics()
    assert Call(server, "sse", EDIT).result() == expected
    changes = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert changes['kv_transfers_total{direction="save"}'] == 4  # two are the replicas'
    assert changes['kv_transfers_total{direction="load"}'] == 4  # as one replica had all three jobs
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
