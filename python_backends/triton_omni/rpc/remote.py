"""The client of a worker in another process.

One thread sends all commands and one polls for all events, so no request's thread ever enters a call.
A request could hang there, as Triton never answers a call whose model died after returning early.

Commands never wait for the lock under which events are delivered. Otherwise a job that sends many events
would delay its own abort.
"""

import logging
import secrets
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from triton_omni.api.errors import InvalidArgument, Reason, RequestError, StageFailed, blame
from triton_omni.api.request import HEALTH
from triton_omni.jobs.messages import Displaced, Emit, Ending, Failed, Job
from triton_omni.rpc import wire
from triton_omni.runtime.threads import Inbox, spawn

_log = logging.getLogger(__name__)

_RETRY_S = 0.2
_RESTARTED = "it was restarted"


@dataclass
class _OpenJob:
    emit: Emit
    session: str = ""  # the session that has the job, once the worker has replied
    abort_is_queued: bool = False


class RemoteWorker:
    def __init__(
        self,
        name: str,
        call: Callable[[bytes], bytes],
        secret: str,
        silence_s: float = 10,
        *,
        caller: str = "",
        session: str = "",
        identity: dict[str, str] | None = None,
        on_heartbeat: Callable[[wire.Events], None] = lambda reply: None,
    ) -> None:
        """The worker counts as lost after `silence_s` without a heartbeat, or a `ConnectionError` of `call`.

        The next heartbeat restores it, unless this client is bound to the `session` of a `Hello`.
        If `identity` is given, a worker with a different identity refuses every job.
        """
        self.name = name
        self.lost: str | None = None  # the reason
        self._call, self._secret, self._silence_s = call, secret, silence_s
        self._lock, self._starting = threading.RLock(), threading.Lock()
        self._jobs: dict[str, _OpenJob] = {}  # `submit` adds without the lock, so loops take a copy
        self._commands: Inbox[wire.Submit | wire.Abort | None] = Inbox()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._poller: threading.Thread | None = None
        self._unheard_s = 0.0
        self._caller, self._on_heartbeat = caller or secrets.token_hex(8), on_heartbeat
        self._bound_to = self._session = session
        self._last_event, self._identity = 0, identity

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def start(self) -> None:
        """Start the threads. The constructor cannot, as Triton allows no call while it loads models."""
        with self._starting:
            if not self._threads:
                with self._lock:
                    self._threads = [spawn("commands", self._send_commands), spawn("watch", self._watch)]
                    self._poller = spawn("poll", self._poll)

    def submit(self, job: Job, emit: Emit) -> None:
        self.start()
        self._jobs[job.id] = _OpenJob(emit)  # first, so that `lose` sees the job or this sees the loss
        if reason := self.lost:
            self._displace(job.id, reason)
        else:
            self._commands.put(wire.Submit(self._secret, job, self._caller, self._bound_to, self._identity))

    def abort(self, job_id: str) -> None:
        """Callers may repeat this at any rate, as at most one abort for each job is queued."""
        if (job := self._jobs.get(job_id)) and not job.abort_is_queued:
            job.abort_is_queued = True
            self._commands.put(wire.Abort(self._secret, job_id))

    def ping(self) -> None:
        if self.lost:
            raise StageFailed(f"{self.name}: {self.lost}")
        try:
            self._greet()
            self._call(HEALTH)
        except Exception as error:
            raise blame(self.name, error) from None

    def lose(self, reason: str) -> None:
        """Mark the worker as lost, and fail all of its jobs with `reason`."""
        with self._lock:
            if self._bound_to:
                self._closed.set()
                self.lost = self.lost or reason
            else:
                _log.error("the %s model is lost: %s", self.name, reason)
                self.lost = reason
            for job_id in self._jobs.copy():
                self._displace(job_id, self.lost)
                self._commands.put(wire.Abort(self._secret, job_id))  # in case it is alive after all

    def close(self) -> None:
        self._closed.set()
        self._commands.put(None)
        for thread in filter(None, [*self._threads, self._poller]):
            thread.join(2 * wire.POLL_WAIT_S)

    def _greet(self) -> None:
        """Raise if the worker's identity or protocol differs. Every version can read a `Hello`."""
        if self._identity:
            self._call(wire.encode(wire.Hello(self._secret, f"{self._caller}-probe", self._identity)))

    def _submit_or_abort(self, command: wire.Submit | wire.Abort) -> str:
        try:
            return self._call(wire.encode(command)).decode()
        except InvalidArgument:  # it could not read the message
            self._greet()
            raise

    def _send_commands(self) -> None:
        while not self._closed.is_set():
            for command in filter(None, self._commands.take_all(60)):
                self._send(command)

    def _send(self, command: wire.Submit | wire.Abort) -> None:
        try:
            if isinstance(command, wire.Abort):
                if job := self._jobs.get(command.job_id):
                    job.abort_is_queued = False
                self._submit_or_abort(command)
            elif job := self._jobs.get(command.job.id):  # unless it has failed in the meantime
                job.session = self._submit_or_abort(command)
        except ConnectionError as error:
            self.lose(str(error))
        except Exception as error:
            if isinstance(command, wire.Submit):  # a lost abort only leaves a job to its deadline
                self.abort(command.job.id)
                self._end(Failed.of(command.job.id, blame(self.name, error)))

    def _poll(self) -> None:
        no_room = False
        while not self._closed.is_set():
            with self._lock:
                if self._poller is not threading.current_thread():
                    return
                poll = wire.Poll(self._secret, self._session, self._last_event, self._caller, no_room)
                # A later job may be with a worker that this poll misses.
                accepted = {job_id: job.session for job_id, job in self._jobs.copy().items() if job.session}
            try:
                reply = wire.read_reply(self._call(wire.encode(poll)), wire.Events)
            except ConnectionError as error:
                self.lose(str(error))
                self._closed.wait(_RETRY_S)
            except Exception as error:  # if it lasts, `_watch` notices the silence
                reason = error.reason if isinstance(error, StageFailed) else None
                if reason is Reason.NOT_LOADED:
                    self._note_unloaded(accepted, blame(self.name, error))
                no_room = reason is Reason.STORE_FULL
                self._closed.wait(_RETRY_S)
            else:
                no_room = False
                self._receive(reply, accepted)

    def _note_unloaded(self, jobs: Iterable[str], error: RequestError) -> None:
        """Fail an unloaded model's jobs, but do not mark it lost, so the first job after a load succeeds."""
        with self._lock:
            self._unheard_s, self.lost = 0.0, None
            for job_id in jobs:
                self._end(Failed.of(job_id, error))

    def _receive(self, reply: wire.Events, accepted: dict[str, str]) -> None:
        with self._lock:
            if self._poller is not threading.current_thread():
                return  # its successor gets the same events
            if self._bound_to not in ("", reply.session):
                self.lose(_RESTARTED)
            if self._bound_to and self.lost:
                return
            for job_id, session in accepted.items():
                if session != reply.session:
                    self._displace(job_id, _RESTARTED)
            self._session, self._last_event = reply.session, reply.last
            self._unheard_s, self.lost = 0.0, None
            self._on_heartbeat(reply)
            for event in reply.events:
                if isinstance(event, Ending):
                    self._end(event)
                elif job := self._jobs.get(event.job_id):
                    job.emit(event)

    def _watch(self) -> None:
        while not self._closed.wait(_RETRY_S):
            with self._lock:
                self._unheard_s += _RETRY_S  # a clock would also count the time that a container is paused
                if self._unheard_s >= self._silence_s:
                    if not self.lost:
                        self.lose(f"it has not answered for {self._silence_s:g} s")
                    self._unheard_s = 0.0
                    self._poller = spawn("poll", self._poll)  # the old one may be stuck for good

    def _displace(self, job_id: str, reason: str) -> None:
        self._end(Displaced.of(job_id, StageFailed(f"{self.name}: {reason}")))

    def _end(self, ending: Ending) -> None:
        with self._lock:
            if job := self._jobs.pop(ending.job_id, None):
                job.emit(ending)
