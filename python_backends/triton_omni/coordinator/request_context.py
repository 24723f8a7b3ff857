"""What one request has under way, and the one place where it waits."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

from msgspec.structs import replace

from triton_omni.api.errors import RequestError, Timeout
from triton_omni.jobs.messages import (
    Displaced,
    Emit,
    Event,
    Failed,
    Finished,
    Progress,
    RequestJob,
    StageJob,
    Tokens,
    Worker,
)
from triton_omni.kv.store import Store
from triton_omni.runtime.threads import Inbox

_log = logging.getLogger(__name__)

_TRIES = 4  # bounded, or a job that kills its replica would kill them all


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


class RequestContext:
    """Other threads may call `interrupt`, `grant_lease` and `report`. All else is the request's own."""

    def __init__(self, job: RequestJob, emit: Emit, timeout_ms: int, store: Store) -> None:
        self.id, self.request_id, self.timeout_ms = job.id, job.request_id, timeout_ms
        self.call = job.payload.call
        self.started = min(time.monotonic(), job.payload.arrived or math.inf)
        self.position: int | None = None  # in the queue of pictures, as last reported
        self.dit_s = 0.0  # on that stage's device
        self.seconds: dict[str, float] = defaultdict(float)
        self.kernels: dict[str, str] = {}  # by stage
        self.leased = False
        self.interrupted = threading.Event()
        self._emit, self._store = emit, store
        self.deadline = self.started + timeout_ms / 1000
        self._inbox: Inbox[Event | None] = Inbox()  # None only wakes the thread
        self._unread: deque[Event | None] = deque()
        self._interruption: RequestError | None = None
        self._running: dict[str, _Running] = {}  # by the id of each job's first try
        self._jobs_made = 0
        self._keys: list[str] = []

    def interrupt(self, error: RequestError) -> None:
        self._interruption = error
        self.interrupted.set()
        self._inbox.put(None)

    def grant_lease(self) -> None:
        self.leased = True
        self._inbox.put(None)

    def report(self, event: str, text: str = "", preview: bytes = b"", /, **details: int) -> None:
        self._emit(
            Progress(self.id, {"event": event, "request_id": self.request_id, **details}, text, preview)
        )

    def open_key(self) -> str:
        self._keys.append(self._store.open_key())
        return self._keys[-1]

    def hand_over(self, key: str) -> None:
        """The caller takes over a key, and must release it."""
        self._keys.remove(key)

    def header(self) -> JobHeader:
        """The fields that every stage job has. Its id is new, so a late event cannot pass for another's."""
        self._jobs_made += 1
        remaining = self.deadline - time.monotonic()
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
        if time.monotonic() >= self.deadline:
            stages = " and ".join(sorted({running.stage_name for running in self._running.values()}))
            raise Timeout(f"{stages or place}: the request ran past timeout_ms, {self.timeout_ms}")

    def wait(self, done: Callable[[], object], place: str = "coordinator") -> None:
        """Hand out events until `done()`, which is asked again after each."""
        while not done():
            if not self._unread:
                self._unread.extend(self._inbox.take_all(self.deadline - time.monotonic()))
            self.check(place)
            if self._unread and (event := self._unread.popleft()):
                self._handle(event)

    def wait_for_all(self) -> None:
        self.wait(lambda: not self._running)

    def close(self) -> None:
        for job_id in list(self._running):
            self.stop(job_id)
        while self._keys:
            self._store.release(self._keys.pop())

    def _handle(self, event: Event) -> None:
        first_id = next((key for key, each in self._running.items() if each.job.id == event.job_id), None)
        if first_id is None:
            return  # from a job that has ended
        running = self._running[first_id]
        if isinstance(event, Displaced) and running.tries_left:
            _log.warning("request %s runs a job again after %s", self.request_id, event.failure.error)
            self._run_again(running)
            return
        if isinstance(event, Failed):
            raise event.failure.error
        if isinstance(event, Finished | Tokens) and event.kernels:
            self.kernels[running.stage_name] = event.kernels
        if isinstance(event, Finished):
            del self._running[first_id]
            for activity, seconds in event.seconds.items():
                self.seconds[activity] += seconds
                if running.stage_name == "dit" and activity not in ("queue", "transfer", "preview"):
                    self.dit_s += seconds
        elif isinstance(event, Tokens):
            running.tries_left = 0  # they would be heard twice
        running.listener(event)

    def _run_again(self, running: _Running) -> None:
        """Under a new id and a new key, as the last try may be alive after all."""
        changes: dict[str, object] = {**self.header()}
        if key := getattr(running.job, "publish_key", None):
            self._keys.remove(key)
            self._store.release(key)
            changes["publish_key"] = self.open_key()
        running.job, running.tries_left = replace(running.job, **changes), running.tries_left - 1
        running.stage.submit(running.job, self._inbox.put)
