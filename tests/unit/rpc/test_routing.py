"""Routing among replicas and running a job again, with replicas that the test plays."""

import queue
import socket
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from tests.support.rig import Readings, Started
from tests.support.server import wait_until
from triton_omni.api.errors import Overloaded, Reason, StageFailed, too_late
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.jobs.messages import (
    Displaced,
    Failed,
    Failure,
    Finished,
    RequestJob,
    RequestPayload,
    TextJob,
    Tokens,
)
from triton_omni.kv.store import SharedMemoryStore
from triton_omni.rpc import wire
from triton_omni.rpc.cluster import discovery, routing
from triton_omni.rpc.cluster.replica_pool import ReplicaPool
from triton_omni.rpc.cluster.routing import Router
from triton_omni.rpc.server import WorkerServer
from triton_omni.runtime.metrics import Metrics


def test_idle_replicas_take_turns():
    router = Router()
    assert [router.choose({"a": 0, "b": 0}) for _ in range(4)] == list("abab")


def test_of_equally_loaded_replicas_a_job_goes_to_the_one_that_computed_its_spans():
    router = Router()
    router.keep("a", "span")
    assert [router.choose({"a": jobs, "b": 0}, ["text", "span"]) for jobs in (0, 0, 1)] == list("aab")


def test_the_router_forgets_old_spans(monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED_SPANS", 1)
    router = Router()
    router.keep("b", "old")
    router.keep("b", "new")
    assert router.choose({"a": 0, "b": 0}, ["old"]) == "a"


class Played:
    def __init__(self, unavailable=None):
        self.unavailable, self.other_jobs, self.aborted = unavailable, 0, []
        self._jobs = queue.SimpleQueue()

    def submit(self, job, emit):
        self._jobs.put((job, emit))

    def abort(self, job_id):
        self.aborted.append(job_id)

    def suspend(self, reason):
        self.unavailable = reason

    def close(self):
        pass

    def take(self):
        return self._jobs.get(timeout=30)


@pytest.fixture
def gather():
    with ExitStack() as cleanup:

        def make(wait_s=30, metrics=None, **members):
            for name, replica in members.items():
                replica.name = name
            replicas = ReplicaPool("dit", lambda: members, metrics or Metrics(), wait_s)
            cleanup.callback(replicas.close)
            return replicas

        yield make


JOB = TextJob(id="job", request_id="request", timeout_s=60, prefix=(), ids=(1,))


def test_a_job_goes_to_the_least_loaded_replica(gather):
    members = {"a": Played(), "b": Played("away"), "c": Played("away")}
    replicas, emitters = gather(**members), {}

    def assert_placed(job_ids, names):
        for job_id, name in zip(job_ids, names, strict=True):
            replicas.submit(replace(JOB, id=job_id), lambda _: None)
            job, emitters[job_id] = members[name].take()
            assert job.id == job_id

    assert_placed("123", "aaa")
    members["b"].unavailable = None
    assert_placed("456", "bbb")
    emitters["4"](Finished("4", {}))
    assert_placed("7", "b")
    members["b"].other_jobs, members["c"].other_jobs, members["c"].unavailable = 5, 2, None
    assert_placed("89", "ca")  # other fronts' jobs count


def test_the_backlog_is_all_but_one_job_on_each_replica(gather):
    metrics, a, b = Readings(), Played("away"), Played("away")
    replicas = gather(metrics=metrics, a=a, b=b)
    for job_id in "12345":
        Started(replicas, replace(JOB, id=job_id))
    wait_until(lambda: metrics.values["requests_waiting:dit"] == 5)
    a.unavailable = None
    wait_until(lambda: metrics.values["requests_waiting:dit"] == 4)
    b.unavailable = None
    Started(replicas, JOB)
    b.take()
    for _ in range(4):
        job, emit = a.take()
        emit(Finished(job.id, {}))
    wait_until(lambda: metrics.values["requests_waiting:dit"] == 0)


def test_a_job_waits_for_a_replica_to_return_and_has_that_much_less_time(gather):
    replicas = gather(a=(only := Played("away")))
    cancelled = Started(replicas, TextJob(id="other", request_id="", timeout_s=9, prefix=(), ids=()))
    Started(replicas, JOB)
    replicas.abort("other")
    assert cancelled.error_text().startswith("cancelled: ")
    only.unavailable = None
    job, _ = only.take()
    assert job.id == "job"
    assert job.timeout_s < 60


def test_with_no_replica_a_job_fails_with_each_ones_reason(gather):
    replicas = gather(0.05, a=Played("refused"), b=Played("silent"))
    reason = "stage_failed: dit: no replica takes work: a: refused; b: silent"
    assert type((started := Started(replicas, JOB)).ending()) is Failed
    assert started.error_text() == reason
    assert str(replicas.outage()) == reason


@pytest.mark.parametrize(
    ("error", "kind", "unavailable"),
    [
        (StageFailed("dit: no master", Reason.STORE_DOWN), Displaced, "no master"),
        (StageFailed("dit: no room", Reason.STORE_FULL), Displaced, "no room"),
        (too_late("dit", 9, 1), Failed, None),
        (StageFailed("dit: missing KV: the store has no such entry", Reason.KV_LOST), Failed, None),
        (StageFailed("dit: the picture is not finite"), Failed, None),
        (StageFailed("dit: the KV store failed, /dev/shm is full: words decide nothing"), Failed, None),
    ],
)
def test_only_a_failure_that_is_the_replicas_own_displaces_a_job(gather, error, kind, unavailable):
    started = Started(gather(a=(replica := Played())), JOB)
    replica.take()[1](Failed.of("job", error))
    assert started.ending() == kind.of("job", error)
    assert replica.unavailable == unavailable


def test_a_job_that_a_draining_replica_refuses_is_displaced(gather):
    started = Started(gather(a=(replica := Played())), JOB)
    job, emit = replica.take()
    with closing(WorkerServer(replica, Metrics())) as server:
        server.refuse_new(Failure.of(Overloaded("the server is shutting down")))
        session = server.carry_out(wire.Submit("secret", job)).decode()
        reply = server.carry_out(wire.Poll("secret", session, 0))
    emit(*wire.read_reply(reply, wire.Events).events)
    assert type(started.ending()) is Displaced


class Scripted:
    """Ends each try with the next of `scripts`: functions from a job's id to its events."""

    def __init__(self, *scripts):
        self._scripts, self.jobs, self.aborted = iter(scripts), [], []

    def submit(self, job, emit):
        self.jobs.append(job)
        for event in next(self._scripts)(job.id):
            emit(event)

    def abort(self, job_id):
        self.aborted.append(job_id)


def dies(job_id):
    return [Displaced.of(job_id, StageFailed("dit: it died")), Finished(job_id, {"denoise": 99})]


def start(stage, folder):
    store, heard = SharedMemoryStore(folder), []
    context = RequestContext(
        RequestJob(id="r", request_id="r", payload=RequestPayload({}, ())), lambda _: None, 30_000, store
    )
    job = TextJob(**context.header(), prefix=(), ids=(1,), publish_key=context.open_key())
    context.start("dit", stage, job, heard.append)
    return context, store, heard


def test_a_displaced_job_runs_again_with_a_new_id_a_new_key_and_the_time_that_is_left(tmp_path):
    stage = Scripted(dies, lambda job_id: [Finished(job_id, {"denoise": 1})])
    context, store, heard = start(stage, tmp_path)
    context.wait_for_all()
    first, second = stage.jobs
    assert first.id != second.id
    assert second.timeout_s < first.timeout_s
    assert heard == [Finished(second.id, {"denoise": 1})]  # and not the first try's late ending
    with pytest.raises(StageFailed, match="no such key"):
        store.put(first.publish_key, b"late")
    store.put(second.publish_key, b"in time")
    context.close()
    assert list(tmp_path.iterdir()) == []


def test_a_job_is_tried_four_times(tmp_path):
    context, _, _ = start(stage := Scripted(*[dies] * 9), tmp_path)
    with pytest.raises(StageFailed, match="dit: it died"):
        context.wait_for_all()
    assert len(stage.jobs) == 4


def test_a_job_that_has_given_tokens_is_not_run_again(tmp_path):
    context, _, _ = start(Scripted(lambda job_id: [Tokens(job_id, (1,)), *dies(job_id)]), tmp_path)
    with pytest.raises(StageFailed, match="dit: it died"):
        context.wait_for_all()


def test_stopping_a_job_stops_its_present_try(tmp_path):
    context, _, _ = start(stage := Scripted(dies, lambda job_id: []), tmp_path)
    context.wait(lambda: len(stage.jobs) == 2)
    context.stop(stage.jobs[0].id)
    assert stage.aborted == [stage.jobs[1].id]


def test_a_name_that_is_gone_has_no_address_but_a_name_servers_failure_is_no_answer(monkeypatch):
    codes = [socket.EAI_NONAME, socket.EAI_AGAIN]

    def look_up(*_, **__):
        raise socket.gaierror(codes.pop(0), "")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert discovery._addresses_of("dit:8001") == []
    with pytest.raises(socket.gaierror):
        discovery._addresses_of("dit:8001")
