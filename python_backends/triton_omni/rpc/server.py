"""A worker as other processes see it. `remote.RemoteWorker` is the other end.

Each caller has a session of its own, so none can take another's events.
"""

import secrets
import threading
from collections import defaultdict, deque
from functools import partial
from typing import Any

from msgspec.structs import replace

from triton_omni.api.errors import Reason
from triton_omni.jobs.messages import Ending, Event, Failed, Failure, Progress, Sample, Stepped, Worker
from triton_omni.kv.store import store_full
from triton_omni.rpc.wire import POLL_WAIT_S, Abort, Events, Poll, Submit, WorkerCall, encode
from triton_omni.runtime.metrics import BufferedMetrics, Metrics
from triton_omni.runtime.threads import spawn

_TICKS = 30


def _holds_an_answer(event: Event) -> bool:
    return isinstance(event, Sample) or (isinstance(event, Progress) and bool(event.picture))


class _Session:
    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self.jobs: set[str] = set()
        self.unconfirmed: deque[Event] = deque()
        self.confirmed = 0  # how many events the caller has said that it has
        self.knows_of_drain = False
        self.silent_ticks = 0  # not by the clock, which runs on while a container is paused

    def confirm(self, count: int) -> None:
        while self.confirmed < count and self.unconfirmed:
            self.unconfirmed.popleft()
            self.confirmed += 1

    def shrink(self) -> str | None:
        """Make the next reply fit: drop the previews, or else fail the largest picture and return its job."""
        previews = [
            each for each in self.unconfirmed if isinstance(each, Stepped | Progress) and each.preview
        ]
        if previews:
            for event in previews:
                self.unconfirmed[self.unconfirmed.index(event)] = replace(event, preview=b"")
        elif answers := [event for event in self.unconfirmed if _holds_an_answer(event)]:
            largest = max(answers, key=lambda answer: len(encode(answer)))
            failed = Failed.of(largest.job_id, store_full())
            self.unconfirmed[self.unconfirmed.index(largest)] = failed
            return largest.job_id
        return None


class WorkerServer:
    def __init__(self, worker: Worker[Any], metrics: Metrics, silence_s: float = 15) -> None:
        """A caller that does not poll for `silence_s` is forgotten, and its jobs are aborted."""
        self.refusal: Failure | None = None  # once set, the error of every new job
        self._worker, self._metrics = worker, metrics
        self._changed = threading.Condition()
        self._sessions: dict[str, _Session] = defaultdict(_Session)
        self._closed = threading.Event()
        spawn("sessions", self._forget_the_silent, silence_s)

    @property
    def busy(self) -> bool:
        """Whether any caller has yet to confirm a job's ending."""
        with self._changed:
            return any(session.jobs or session.unconfirmed for session in self._sessions.values())

    def refuse_new(self, failure: Failure) -> None:
        with self._changed:
            self.refusal = replace(failure, reason=Reason.DRAINING)
            self._changed.notify_all()

    def begin_session(self, caller: str) -> str:
        if self.refusal:
            raise self.refusal.error
        self._forget(caller)
        with self._changed:
            return self._sessions[caller].id

    def carry_out(self, call: WorkerCall) -> bytes:
        """Return the reply to a call, which must have been authorised."""
        match call:
            case Submit():
                return self._submit(call).encode()
            case Poll():
                return encode(self._poll(call))
            case Abort():
                self._worker.abort(call.job_id)
                return b""

    def close(self) -> None:
        self._worker.close()
        self._closed.set()

    def _submit(self, call: Submit) -> str:
        """Return the id of the session that has the job."""
        with self._changed:
            session = self._sessions[call.caller]
            if call.session not in ("", session.id):
                return call.session  # the caller's next poll tells it that its session is over
            if self.refusal:
                self._emit(session, Failed(call.job.id, self.refusal))
                return session.id
            session.jobs.add(call.job.id)
        try:
            self._worker.submit(call.job, partial(self._emit, session))
        except BaseException:
            session.jobs.discard(call.job.id)
            raise
        return session.id

    def _poll(self, call: Poll) -> Events:
        """Wait a moment for events. An empty reply is the worker's heartbeat."""
        failed_job = None
        with self._changed:
            session = self._sessions[call.caller]
            session.silent_ticks = 0
            if call.session == session.id:
                session.confirm(call.after)
                if call.no_room:
                    failed_job = session.shrink()
                self._changed.wait_for(
                    lambda: session.unconfirmed or session.knows_of_drain != bool(self.refusal), POLL_WAIT_S
                )
            session.knows_of_drain = bool(self.refusal)
            events = Events(
                session.id,
                session.confirmed + len(session.unconfirmed),
                tuple(session.unconfirmed),
                draining=session.knows_of_drain,
                other_jobs=sum(len(other.jobs) for other in self._sessions.values() if other is not session),
                counts=self._metrics.take() if isinstance(self._metrics, BufferedMetrics) else (),
            )
        if failed_job:  # its other samples may still be running
            self._worker.abort(failed_job)
        return events

    def _emit(self, session: _Session, event: Event) -> None:
        with self._changed:
            session.unconfirmed.append(event)
            if isinstance(event, Ending):
                session.jobs.discard(event.job_id)
            self._changed.notify_all()

    def _forget(self, caller: str) -> None:
        with self._changed:
            session = self._sessions.pop(caller, None)
            orphans = list(session.jobs) if session else []
        for job_id in orphans:
            self._worker.abort(job_id)

    def _forget_the_silent(self, silence_s: float) -> None:
        while not self._closed.wait(silence_s / _TICKS):
            with self._changed:
                for session in self._sessions.values():
                    session.silent_ticks += 1
                gone = [caller for caller, session in self._sessions.items() if session.silent_ticks > _TICKS]
            for caller in gone:
                self._forget(caller)
