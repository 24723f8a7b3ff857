"""Both ends of the link between two models, over a wire that loses things."""

import threading

import pytest

from tests.handoff.rig import Started
from tests.support.server import wait_until
from triton_omni.errors import StageFailed
from triton_omni.jobs import Answer, Finished, TextJob, Tokens
from triton_omni.kv.store import FULL_ADVICE
from triton_omni.serving import wire
from triton_omni.serving.endpoint import Endpoint
from triton_omni.serving.remote import RemoteWorker


class Link:
    """It plays the worker too. `carry` gets every reply to a poll, and may raise or wait."""

    def __init__(self):
        self.endpoint, self.submitted, self.carry = Endpoint(self, "secret"), [], lambda reply: None

    def submit(self, job, emit):
        self.submitted.append(job.id)

    def abort(self, job_id):
        pass

    def call(self, message):
        call = wire.decode(message, wire.Submit | wire.Abort | wire.Poll)
        if not isinstance(call, wire.Poll):
            self.endpoint.command(call)
            return b"ok"
        reply = wire.encode(self.endpoint.poll(call))
        self.carry(reply)
        return reply

    def start(self, name):
        started = Started(self.remote, TextJob(id=name, request_id=name, timeout_s=60, prefix=(), ids=(1,)))
        wait_until(lambda: name in self.submitted or started.ended)
        return started


@pytest.fixture
def link():
    link = Link()
    link.remote = RemoteWorker("ar", link.call, "secret")
    yield link
    link.remote.close()


def test_a_lost_reply_loses_and_repeats_no_event(link):
    job, losses = link.start("job"), iter([True, False, True, True])

    def carry(reply):
        if next(losses, False):
            raise StageFailed("lost")

    link.carry = carry
    for token in range(3):
        link.endpoint.emit(Tokens("job", (token,)))
        wait_until(lambda token=token: token in job.tokens)
    link.endpoint.emit(Finished("job", {}))
    assert isinstance(job.ending(), Finished)
    assert job.tokens == [0, 1, 2]
    wait_until(lambda: link.endpoint.delivered)


def test_an_answer_that_finds_no_room_holds_up_no_other(link):
    def carry(reply):
        if len(reply) > 1000:
            raise StageFailed(FULL_ADVICE)

    link.carry = carry
    large, small = link.start("large"), link.start("small")
    link.endpoint.emit(Answer("large", {}, "x" * 2000, None, b""))
    link.endpoint.emit(Answer("small", {}, "fits", None, b""))
    assert large.ending().message == f"stage_failed: {FULL_ADVICE}"
    assert small.ending().text == "fits"


def test_a_worker_is_found_again_after_several_polls_that_never_return(link):
    stuck, release = [], threading.Event()

    def carry(reply):
        if len(stuck) < 2:
            stuck.append(reply)
            release.wait()

    link.carry, link.remote = carry, RemoteWorker("ar", link.call, "secret", silence_s=0.4)
    try:
        assert link.start("job").ending().message == "stage_failed: ar: it has not answered for 0.4 s"
        wait_until(lambda: len(stuck) == 2)
        link.remote._silence_s = 2  # longer than a poll waits
        wait_until(lambda: not link.remote.lost)
    finally:
        release.set()


def test_the_jobs_of_a_worker_that_was_loaded_again_fail(link):
    job = link.start("job")
    link.endpoint.emit(Tokens("job", (1,)))
    wait_until(lambda: job.tokens)
    link.endpoint = Endpoint(link, "secret")
    assert job.ending().message == "stage_failed: ar: it was restarted"
