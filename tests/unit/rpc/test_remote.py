"""Both ends of the link between two models, over a wire that loses things."""

import threading
from contextlib import closing

import pytest

from tests.support.rig import Started
from tests.support.server import wait_until
from triton_omni.api.errors import Overloaded, StageFailed
from triton_omni.jobs.messages import Answer, Displaced, Failure, Finished, Progress, Stepped, TextJob, Tokens
from triton_omni.kv.store import store_full
from triton_omni.rpc import wire
from triton_omni.rpc.remote import RemoteWorker
from triton_omni.rpc.server import WorkerServer
from triton_omni.runtime.metrics import Metrics


def text_job(name):
    return TextJob(id=name, request_id=name, timeout_s=60, prefix=(), ids=(1,))


class Link:
    """It plays the worker too. `carry` gets every reply to a poll, and may raise, wait or replace it."""

    def __init__(self):
        self.server, self.carry = WorkerServer(self, Metrics()), lambda reply: None
        self.submitted, self.aborted = {}, []

    def submit(self, job, emit):
        self.submitted[job.id] = emit

    def abort(self, job_id):
        self.aborted.append(job_id)

    def close(self):
        pass

    def emit(self, event):
        self.submitted[event.job_id](event)

    def call(self, message):
        call = wire.decode(message, wire.WorkerCall)
        reply = self.server.carry_out(call)
        return (self.carry(reply) or reply) if isinstance(call, wire.Poll) else reply

    def start(self, name, remote=None):
        started = Started(remote or self.remote, text_job(name))
        wait_until(lambda: name in self.submitted or started.ended)
        return started


@pytest.fixture
def link():
    link = Link()
    link.remote = RemoteWorker("ar", link.call, "secret")
    yield link
    link.remote.close()
    link.server.close()


def test_a_lost_reply_loses_and_repeats_no_event(link):
    job, losses = link.start("job"), iter([True, False, True, True])

    def carry(reply):
        if next(losses, False):
            raise StageFailed("lost")

    link.carry = carry
    for token in range(3):
        link.emit(Tokens("job", (token,)))
        wait_until(lambda token=token: token in job.tokens)
    link.emit(Finished("job", {}))
    assert isinstance(job.ending(), Finished)
    assert job.tokens == [0, 1, 2]
    wait_until(lambda: not link.server.busy)


def test_an_answer_that_finds_no_room_holds_up_no_other(link):
    def carry(reply):
        return wire.encode(Failure.of(store_full())) if len(reply) > 1000 else None

    link.carry = carry
    large, small = link.start("large"), link.start("small")
    link.emit(Answer("large", {}, ("x" * 2000,)))
    link.emit(Answer("small", {}, ("fits",)))
    assert large.error_text() == str(store_full())
    assert small.ending().parts == ("fits",)


def test_a_preview_that_finds_no_room_is_lost_before_any_answer(link):
    link.carry = lambda reply: wire.encode(Failure.of(store_full())) if len(reply) > 1000 else None
    job = link.start("job")
    link.emit(Stepped("job", 1, 2, bytes(2000)))
    link.emit(Answer("job", {}, ("fits",)))
    assert job.ending().parts == ("fits",)


def test_a_finished_picture_that_finds_no_room_fails_its_request(link):
    link.carry = lambda reply: wire.encode(Failure.of(store_full())) if len(reply) > 1000 else None
    job = link.start("job")
    link.emit(Progress("job", {"event": "image"}, picture=bytes(2000)))
    link.emit(Answer("job", {}, ("fits",)))
    assert job.error_text() == str(store_full())


def test_a_worker_is_found_again_after_several_polls_that_never_return(link):
    stuck, release = [], threading.Event()

    def carry(reply):
        if len(stuck) < 2:
            stuck.append(reply)
            release.wait()

    link.carry, link.remote = carry, RemoteWorker("ar", link.call, "secret", silence_s=0.4)
    try:
        assert link.start("job").error_text() == "stage_failed: ar: it has not answered for 0.4 s"
        wait_until(lambda: len(stuck) == 2)
        link.remote._silence_s = 2  # longer than a poll waits
        wait_until(lambda: not link.remote.lost)
    finally:
        release.set()


def test_the_jobs_of_a_worker_that_was_loaded_again_fail(link):
    job = link.start("job")
    link.emit(Tokens("job", (1,)))
    wait_until(lambda: job.tokens)
    link.server.close()
    link.server = WorkerServer(link, Metrics())
    assert job.error_text() == "stage_failed: ar: it was restarted"


def test_two_callers_get_their_own_events_and_hear_of_each_others_load(link):
    beats = []
    with closing(RemoteWorker("ar", link.call, "secret", on_heartbeat=beats.append)) as other:
        jobs = {"ours": link.start("ours"), "theirs": link.start("theirs", other)}
        for token in range(20):
            link.emit(Tokens("ours", (token,)))
            link.emit(Tokens("theirs", (-token,)))
        wait_until(lambda: len(jobs["theirs"].tokens) == 20)
        assert beats[-1].other_jobs == 1
        for name, job in jobs.items():
            link.emit(Finished(name, {}))
            assert isinstance(job.ending(), Finished)
    assert jobs["ours"].tokens == [-token for token in jobs["theirs"].tokens] == list(range(20))


def test_a_caller_that_stops_polling_is_forgotten_with_its_jobs(link):
    link.server.close()
    link.server = WorkerServer(link, Metrics(), silence_s=0.2)
    link.server.carry_out(wire.Submit("secret", text_job("orphan"), "gone"))
    link.emit(Tokens("orphan", (1,)))
    assert link.server.busy
    wait_until(lambda: link.aborted == ["orphan"])
    link.emit(Finished("orphan", {}))
    assert not link.server.busy


def test_a_new_session_ends_the_last_ones_jobs_and_takes_no_late_one(link):
    first = link.server.begin_session("front")
    link.server.carry_out(wire.Submit("secret", text_job("early"), "front", first))
    link.server.begin_session("front")
    link.server.carry_out(wire.Submit("secret", text_job("late"), "front", first))
    assert (list(link.submitted), link.aborted) == (["early"], ["early"])


def test_a_broken_connection_displaces_jobs_at_once_and_ends_a_session_for_good(link):
    session = link.server.begin_session("front")
    link.remote = RemoteWorker("dit", link.call, "secret", caller="front", session=session)
    job, breaks = link.start("job"), [ConnectionError("reset")]

    def carry(reply):
        if breaks:
            raise breaks.pop()

    link.carry = carry
    link.emit(Tokens("job", (1,)))
    assert job.ending() == Displaced.of("job", StageFailed("dit: reset"))
    assert link.start("next").ending() == Displaced.of("next", StageFailed("dit: reset"))


def test_a_draining_worker_says_so_and_finishes_only_the_jobs_that_it_has(link):
    beats = []
    link.remote = RemoteWorker("dit", link.call, "secret", on_heartbeat=beats.append)
    admitted = link.start("admitted")
    link.server.refuse_new(Failure.of(Overloaded("going")))
    wait_until(lambda: beats and beats[-1].draining)
    assert link.start("new").error_text() == "overloaded: going"
    with pytest.raises(Overloaded):
        link.server.begin_session("another")
    assert link.server.busy
    link.emit(Finished("admitted", {}))
    assert isinstance(admitted.ending(), Finished)
    wait_until(lambda: not link.server.busy)


def test_aborts_that_are_repeated_while_the_link_is_slow_do_not_pile_up_before_a_new_job(link):
    """`bagel_stream` repeats the abort of a cancelled stream until it has ended."""
    link.start("cancelled")
    link.start("slow")
    release = threading.Event()

    def abort(job_id):
        link.aborted.append(job_id)
        release.wait(30)

    link.abort = abort
    link.remote.abort("slow")
    wait_until(lambda: link.aborted)
    for _ in range(1000):
        link.remote.abort("cancelled")
    release.set()
    link.start("new")
    assert link.aborted == ["slow", "cancelled"]
    link.remote.abort("cancelled")  # that one may have been lost
    wait_until(lambda: link.aborted == ["slow", "cancelled", "cancelled"])


def test_no_command_waits_for_events_to_be_passed_on(link):
    relaying, release = threading.Event(), threading.Event()

    def relay(event):
        relaying.set()
        release.wait(60)

    def command():
        for name in "first", "second":
            link.remote.submit(text_job(name), relay)
            link.remote.abort(name)

    link.remote.submit(text_job("talkative"), relay)
    wait_until(lambda: link.submitted)
    link.emit(Tokens("talkative", (1,)))
    try:
        assert relaying.wait(30)
        threading.Thread(target=command).start()
        wait_until(lambda: link.aborted == ["first", "second"], 10)
        assert list(link.submitted) == ["talkative", "first", "second"]
    finally:
        release.set()
