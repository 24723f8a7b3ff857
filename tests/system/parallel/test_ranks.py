"""`--dit-parallel` through a real Triton."""

import os
import time

import psutil
import pytest

from tests.support import reference
from tests.support.calls import ROUTES, Call
from tests.support.footprint import entries, shm_use
from tests.support.ranks import followers, group_flags, has_ended
from tests.support.server import START_S, PlainTriton, Server, wait_until
from tests.support.workload import ENDLESS_FLAGS, PICTURE
from triton_omni.api.errors import RequestError

MODEL = "--model", reference.CHECKPOINT, "--dtype", "float32", "--span-cache-bytes", 0, *ENDLESS_FLAGS
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}
ENDLESS = {**PICTURE, "num_inference_steps": 1_000_000}
REPLICAS = 'replicas{stage="dit"}'


def assert_the_reference_cases_match(client, names):
    for name in names:
        reference.assert_matches(name, client.generate(**reference.request(name)), "float32")


def sickness(server):
    try:
        server.client.check_health()
    except (RequestError, ConnectionError) as error:
        return str(error)
    return None


@pytest.fixture(scope="module")
def three():
    with Server(*MODEL, *group_flags(3), env=ENVIRONMENT) as server:
        folder = server.run_folder
        yield server
        last = followers(server.process.pid)
    assert server.process.returncode == 0
    assert [has_ended(follower) for follower in last] == [True, True]
    assert entries(folder) == []


def test_the_reference_cases_match_on_three_ranks(three):
    assert "the 3 ranks passed their self-check" in three.log
    assert len(reference.CASES) == 17
    assert_the_reference_cases_match(three.client, reference.CASES)


def test_reference_cases_match_on_two_ranks_of_a_plain_triton_and_none_outlives_it(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = *MODEL, *group_flags(2), "--share-weights", "--offload"  # `three` does without these two
    with PlainTriton.rendered(tmp_path, *flags) as server:
        assert_the_reference_cases_match(server.client, reference.SAMPLE)
        (follower,) = followers(server.process.pid)
        follower.suspend()
    assert server.process.returncode == 0
    assert has_ended(follower)


def test_bytes_do_not_depend_on_the_load(three):
    requests = [{**PICTURE, "width": 16 * n, "height": 32, "seed": n} for n in range(1, 5)]
    alone = [Call(three, "grpc", inputs).result() for inputs in requests]
    calls = [Call(three, route, inputs) for route in ROUTES[1:3] for inputs in requests]
    assert [call.result() for call in calls] == alone * 2


def test_the_ranks_sockets_are_on_loopback(three):
    ranks = [three.stub("bagel_dit"), *followers(three.process.pid)]
    addresses = [{socket.laddr.ip for socket in rank.net_connections()} for rank in ranks]
    assert addresses == [{"127.0.0.1"}] * 3


def test_a_client_that_leaves_during_a_collective_costs_no_rank(three):
    expected, before = Call(three, "sse", PICTURE).result(), followers(three.process.pid)
    call = Call(three, "grpc_stream", ENDLESS).wait_for("step")
    before[0].suspend()
    try:
        call.cancel()
        wait_until(lambda: not three.metrics()["requests_in_flight"], 5, "the request's end")
    finally:
        before[0].resume()
    assert Call(three, "sse", PICTURE).result() == expected
    assert followers(three.process.pid) == before


def test_a_frozen_rank_fails_requests_by_name_and_the_group_returns_with_nothing_held(three):
    expected, before = Call(three, "sse", PICTURE).result(), shm_use(three)
    old, leader = followers(three.process.pid), three.stub("bagel_dit")
    call = Call(three, "sse", ENDLESS).wait_for("step")
    old[1].suspend()
    began = time.monotonic()
    assert "stage_failed: dit: rank 2 on cpu has not answered for 8 s" in str(call.error())
    assert time.monotonic() - began < 15
    assert "rank 2 on cpu" in sickness(three)

    wait_until(lambda: not sickness(three), START_S, "the group's return")
    assert Call(three, "sse", PICTURE).result() == expected
    assert all(map(has_ended, old))
    assert three.stub("bagel_dit") == leader
    assert shm_use(three) == before


def test_a_killed_leader_takes_even_a_frozen_rank_with_it_and_the_group_returns(three):
    expected, old = Call(three, "sse", PICTURE).result(), followers(three.process.pid)
    call = Call(three, "sse", ENDLESS).wait_for("step")
    old[0].suspend()
    three.stub("bagel_dit").kill()
    assert "stage_failed: dit: its process died" in str(call.error())
    wait_until(lambda: all(map(has_ended, old)), 15, "the followers' end")
    wait_until(lambda: followers(three.process.pid) and not sickness(three), START_S, "the group's return")
    assert Call(three, "sse", PICTURE).result() == expected


def test_a_killed_rank_hands_its_jobs_to_another_group_and_none_outlives_a_killed_server():
    slow = {**PICTURE, "num_inference_steps": 30}
    with Server(*MODEL, *group_flags(2, replicas=2), env=ENVIRONMENT) as server:
        wait_until(lambda: not sickness(server) and server.metrics()[REPLICAS] == 2)
        expected, victim = Call(server, "sse", slow).result(), followers(server.process.pid)[0]
        victim.suspend()  # so that its group's share is still in a collective when it dies
        calls = [Call(server, route, slow) for route in ROUTES]
        wait_until(lambda: any("step" in call.events or call.done() for call in calls))
        victim.kill()
        assert [call.result() for call in calls] == [expected] * len(calls)
        assert server.metrics()['jobs_displaced_total{stage="dit"}'] > 0

        wait_until(lambda: server.log.count("on cpu+cpu takes work") == 3, START_S, "the group's return")
        assert [call.result() for call in [Call(server, "sse", slow) for _ in range(2)]] == [expected] * 2
        family = psutil.Process(server.process.pid).children(recursive=True)
        followers(server.process.pid)[0].suspend()
        server.process.kill()
        wait_until(lambda: all(map(has_ended, family)), what="the end of every process")
