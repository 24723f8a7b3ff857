"""What one request has under way, and the one place where it waits."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

from msgspec.structs import replace

from triton_omni.errors import RequestError, Timeout, parse_error
from triton_omni.inbox import Inbox
from triton_omni.jobs import Emit, Event, Failed, Finished, Progress, RequestJob, StageJob, Tokens, Worker
from triton_omni.kv.store import Store

_log = logging.getLogger(__name__)

_TRIES = 4  # bounded, or a job that kills its replica would kill them all


class Displaced(Failed, frozen=True):
    """A job ended through no fault of its own, and may run again. It never leaves the process."""


class JobHeader(TypedDict):
    id: str
    request_id: str
    timeout_s: float


@dataclass
class _Running:
    stage_name: str
    stage: Worker[Any]
    listener: Emit
    job: StageJob  # the present try
    tries_left: int = _TRIES - 1


class Errand:
    """Other threads may call `interrupt` and `grant_lease`. All else runs on the request's own thread."""

    def __init__(self, job: RequestJob, emit: Emit, timeout_ms: int, store: Store) -> None:
        self.id, self.request_id, self.timeout_ms = job.id, job.request_id, timeout_ms
        self.started = time.monotonic()
        self.seconds: dict[str, float] = defaultdict(float)
        self.kernels: dict[str, str] = {}  # by stage
        self.leased = False
        self._emit, self._store = emit, store
        self._deadline = self.started + timeout_ms / 1000
        self._inbox: Inbox[Event | None] = Inbox()  # None only wakes the thread
        self._unread: deque[Event | None] = deque()
        self._interruption: RequestError | None = None
        self._running: dict[str, _Running] = {}  # by the id of each job's first try
        self._jobs_made = 0
        self._slots: list[str] = []

    def interrupt(self, error: RequestError) -> None:
        self._interruption = error
        self._inbox.put(None)

    def grant_lease(self) -> None:
        self.leased = True
        self._inbox.put(None)

    def report(self, event: str, text: str = "", **details: int) -> None:
        self._emit(Progress(self.id, {"event": event, "request_id": self.request_id, **details}, text))

    def open_slot(self) -> str:
        self._slots.append(self._store.open_slot())
        return self._slots[-1]

    def hand_over(self, key: str) -> None:
        """The caller takes over a slot, and must release it."""
        self._slots.remove(key)

    def header(self) -> JobHeader:
        """The fields that every stage job has. Its id is new, so a late event cannot pass for another's."""
        self._jobs_made += 1
        remaining = self._deadline - time.monotonic()
        return JobHeader(id=f"{self.id}.{self._jobs_made}", request_id=self.request_id, timeout_s=remaining)

    def start(self, stage_name: str, stage: Worker[Any], job: StageJob, listener: Emit) -> None:
        """`listener` hears the job's events during `wait`. The job's failure is raised there."""
        self._running[job.id] = _Running(stage_name, stage, listener, job)
        stage.submit(job, self._inbox.put)

    def stop(self, job_id: str) -> None:
        running = self._running.pop(job_id)
        running.stage.abort(running.job.id)

    def check(self, place: str = "coordinator") -> None:
        """Raise if the request must end: it was interrupted, or its deadline has passed."""
        if self._interruption:
            raise self._interruption
        if time.monotonic() >= self._deadline:
            stages = " and ".join(sorted({running.stage_name for running in self._running.values()}))
            raise Timeout(f"{stages or place}: the request ran past timeout_ms, {self.timeout_ms}")

    def wait(self, done: Callable[[], object], place: str = "coordinator") -> None:
        """Hand out events until `done()`, which is asked again after each."""
        while not done():
            if not self._unread:
                self._unread.extend(self._inbox.take_all(self._deadline - time.monotonic()))
            self.check(place)
            if self._unread and (event := self._unread.popleft()):
                self._handle(event)

    def wait_for_all(self) -> None:
        self.wait(lambda: not self._running)

    def close(self) -> None:
        for job_id in list(self._running):
            self.stop(job_id)
        while self._slots:
            self._store.release(self._slots.pop())

    def _handle(self, event: Event) -> None:
        first_id = next((key for key, each in self._running.items() if each.job.id == event.job_id), None)
        if first_id is None:
            return  # from a job that has ended
        running = self._running[first_id]
        if isinstance(event, Displaced) and running.tries_left:
            _log.warning("request %s runs a job again after %s", self.request_id, event.message)
            self._run_again(running)
            return
        if isinstance(event, Failed):
            raise parse_error(event.message)
        if isinstance(event, Finished | Tokens) and event.kernels:
            self.kernels[running.stage_name] = event.kernels
        if isinstance(event, Finished):
            del self._running[first_id]
            for activity, seconds in event.seconds.items():
                self.seconds[activity] += seconds
        elif isinstance(event, Tokens):
            running.tries_left = 0  # they would be heard twice
        running.listener(event)

    def _run_again(self, running: _Running) -> None:
        """Under a new id and into a new slot, as the last try may be alive after all."""
        changes: dict[str, object] = {**self.header()}
        if key := getattr(running.job, "publish_key", None):
            self._slots.remove(key)
            self._store.release(key)
            changes["publish_key"] = self.open_slot()
        running.job, running.tries_left = replace(running.job, **changes), running.tries_left - 1
        running.stage.submit(running.job, self._inbox.put)
