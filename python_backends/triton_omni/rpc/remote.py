"""A worker in another process.

One thread sends all commands and one polls for all events, so no request's thread ever enters a call.
That matters: Triton never answers a call whose model died after returning early.
"""

import logging
import secrets
import threading
from collections.abc import Callable

from triton_omni.coordinator.errand import Displaced
from triton_omni.errors import StageFailed, blame
from triton_omni.inbox import Inbox
from triton_omni.jobs import Emit, Ending, Failed, Job
from triton_omni.kv.store import FULL_ADVICE
from triton_omni.serving import wire

_log = logging.getLogger(__name__)

_RETRY_S = 0.2
_UNLOADING_S = 3  # calls fail while Triton stops, and one more just as it unloads us would crash it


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
        on_heartbeat: Callable[[wire.Events], None] = lambda reply: None,
    ) -> None:
        """The worker counts as lost after `silence_s` without a heartbeat, or a `ConnectionError` of `call`.

        The next heartbeat ends that, unless this is bound to the `session` that a `Hello` gave `caller`.
        """
        self.name = name
        self.lost: str | None = None  # the reason
        self._call, self._secret, self._silence_s = call, secret, silence_s
        self._lock = threading.RLock()
        self._emitters: dict[str, Emit] = {}
        self._commands: Inbox[wire.Submit | wire.Abort | None] = Inbox()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._poller: threading.Thread | None = None
        self._unheard_s = 0.0
        self._caller, self._on_heartbeat = caller or secrets.token_hex(8), on_heartbeat
        self._bound_to = self._session = session
        self._last_event = 0

    @property
    def busy(self) -> bool:
        return bool(self._emitters)

    def start(self) -> None:
        """Not done on construction, as Triton allows no call while it is loading models."""
        with self._lock:
            if not self._threads:
                self._threads = [_spawn(self._send_commands), _spawn(self._watch)]
                self._poller = _spawn(self._poll)

    def submit(self, job: Job, emit: Emit) -> None:
        self.start()
        with self._lock:
            self._emitters[job.id] = emit
            if self.lost:
                self._displace(job.id)
            else:
                self._commands.put(wire.Submit(self._secret, job, self._caller, self._bound_to))

    def abort(self, job_id: str) -> None:
        if job_id in self._emitters:
            self._commands.put(wire.Abort(self._secret, job_id))

    def ping(self) -> None:
        if self.lost:
            raise StageFailed(f"{self.name}: {self.lost}")
        try:
            self._call(wire.HEALTH)
        except Exception as error:
            raise blame(self.name, error) from None

    def lose(self, reason: str) -> None:
        """Fail every job by name, now."""
        with self._lock:
            if self._bound_to:
                self._closed.set()
                self.lost = self.lost or reason
            else:
                _log.error("the %s model is lost: %s", self.name, reason)
                self.lost = reason
            for job_id in list(self._emitters):
                self.abort(job_id)  # in case it is alive after all
                self._displace(job_id)

    def close(self) -> None:
        """Do this first when unloading: a call that is made after Triton has begun crashes it."""
        self._closed.set()
        self._commands.put(None)
        for thread in filter(None, [*self._threads, self._poller]):
            thread.join(2 * wire.POLL_WAIT_S)

    def _send_commands(self) -> None:
        while not self._closed.is_set():
            for command in filter(None, self._commands.take_all(60)):
                self._send(command)

    def _send(self, command: wire.Submit | wire.Abort) -> None:
        if isinstance(command, wire.Submit) and command.job.id not in self._emitters:
            return  # it has failed in the meantime
        try:
            self._call(wire.encode(command))
        except ConnectionError as error:
            self.lose(str(error))
        except Exception as error:
            if isinstance(command, wire.Submit):  # a lost abort only leaves a job to its deadline
                self.abort(command.job.id)
                self._end(Failed(command.job.id, str(blame(self.name, error))))

    def _poll(self) -> None:
        no_room = False
        while not self._closed.is_set():
            with self._lock:
                if self._poller is not threading.current_thread():
                    return
                poll = wire.Poll(self._secret, self._session, self._last_event, self._caller, no_room)
            try:
                reply = wire.decode(self._call(wire.encode(poll)), wire.Events)
            except ConnectionError as error:
                self.lose(str(error))
                self._closed.wait(_RETRY_S)
            except Exception as error:  # if it lasts, `_watch` notices the silence
                no_room = FULL_ADVICE in str(error)
                self._closed.wait(_RETRY_S if no_room else min(_UNLOADING_S, self._silence_s / 3))
            else:
                no_room = False
                self._receive(reply)

    def _receive(self, reply: wire.Events) -> None:
        with self._lock:
            if self._poller is not threading.current_thread():
                return  # its successor gets the same events
            if self._session not in ("", reply.session):
                self.lose("it was restarted")
            if self._bound_to and self.lost:
                return
            self._session, self._last_event = reply.session, reply.last
            self._unheard_s, self.lost = 0.0, None
            self._on_heartbeat(reply)
            for event in reply.events:
                if emit := self._emitters.get(event.job_id):
                    if isinstance(event, Ending):
                        del self._emitters[event.job_id]
                    emit(event)

    def _watch(self) -> None:
        while not self._closed.wait(_RETRY_S):
            with self._lock:
                self._unheard_s += _RETRY_S  # not by the clock, which runs on while a container is paused
                if self._unheard_s >= self._silence_s:
                    if not self.lost:
                        self.lose(f"it has not answered for {self._silence_s:g} s")
                    self._unheard_s = 0.0
                    self._poller = _spawn(self._poll)  # the old one may be stuck for good

    def _displace(self, job_id: str) -> None:
        self._end(Displaced(job_id, str(StageFailed(f"{self.name}: {self.lost}"))))

    def _end(self, failure: Failed) -> None:
        with self._lock:
            if emit := self._emitters.pop(failure.job_id, None):
                emit(failure)


def _spawn(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread
