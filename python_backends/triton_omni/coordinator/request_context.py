"""The jobs and store keys of one sample of a request, and the one place where it waits for them."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeVar

from msgspec.structs import replace

from triton_omni.api.errors import RequestError, Timeout
from triton_omni.jobs.messages import (
    DenoiseJob,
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

_Value = TypeVar("_Value")

_TRIES = 4  # without a bound, a job that kills its replica would kill them all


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
    seconds: dict[str, float] = field(default_factory=dict)  # as it last reported them


class RequestContext:
    """Other threads may call only `interrupt`, `grant_lease` and `report_position`."""

    def __init__(self, job: RequestJob, emit: Emit, timeout_ms: int, store: Store, sample: int = 0) -> None:
        self.id, self.group, self.timeout_ms = f"{job.id}.{sample}", job.id, timeout_ms
        is_alone = job.payload.call.samples == 1
        self.request_id = job.request_id if is_alone else f"{job.request_id}-{sample}"
        self.names = {"request_id": self.request_id, **({} if is_alone else {"sample": sample})}  # for `info`
        self.started = min(time.monotonic(), job.payload.arrived or math.inf)
        self.position: int | None = None  # in the queue of pictures, as last reported
        self.queued_part = 0  # that `position` is about
        self.seconds: dict[str, float] = defaultdict(float)  # by phase; "dit" is all time on that device
        self.kernels: dict[str, str] = {}  # by stage
        self.adapter = ""  # the digest of the one that it holds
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

    def report(
        self, event: str, text: str = "", preview: bytes = b"", picture: bytes = b"", **details: object
    ) -> None:
        self._emit(Progress(self.group, {"event": event, **self.names, **details}, text, preview, picture))

    def report_position(self, position: int) -> None:
        self.position = position
        self.report("queued", part=self.queued_part, position=position)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[phase] += time.monotonic() - began

    def open_key(self) -> str:
        self._keys.append(self._store.open_key())
        return self._keys[-1]

    def release(self, key: str) -> None:
        self._keys.remove(key)
        self._store.release(key)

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
        self._charge(running)

    def check(self, place: str = "coordinator") -> None:
        """Raise if the request must end: it was interrupted, or its deadline has passed."""
        if self._interruption:
            raise self._interruption
        if time.monotonic() >= self.deadline:
            stages = " and ".join(sorted({running.stage_name for running in self._running.values()}))
            raise Timeout(f"{stages or place}: the request ran past timeout_ms, {self.timeout_ms}")

    def wait(self, outcome: Callable[[], _Value | None], place: str = "coordinator") -> _Value:
        """Pass events to their listeners until `outcome()` is true, and return it."""
        while not (value := outcome()):
            if not self._unread:
                self._unread.extend(self._inbox.take_all(self.deadline - time.monotonic()))
            self.check(place)
            if self._unread and (event := self._unread.popleft()):
                self._handle(event)
        return value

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
        if isinstance(event, Finished | Tokens):
            running.seconds = event.seconds
            if event.kernels:
                self.kernels[running.stage_name] = event.kernels
        if isinstance(event, Finished):
            self._charge(self._running.pop(first_id))
        elif isinstance(event, Tokens):
            running.tries_left = 0  # another try would repeat them
        running.listener(event)

    def _charge(self, ended: _Running) -> None:
        for activity, seconds in ended.seconds.items():
            self.seconds[activity] += seconds
            if ended.stage_name == "dit" and activity not in ("queue", "transfer", "preview"):
                self.seconds["dit"] += seconds

    def _run_again(self, running: _Running) -> None:
        """The new try gets a new id and new keys, as the last one may still be alive."""
        changes: dict[str, object] = {**self.header()}
        if isinstance(running.job, DenoiseJob):
            changes["output_keys"] = {name: self._renew(key) for name, key in running.job.output_keys.items()}
        elif key := getattr(running.job, "publish_key", None):
            changes["publish_key"] = self._renew(key)
        running.job, running.tries_left = replace(running.job, **changes), running.tries_left - 1
        running.stage.submit(running.job, self._inbox.put)

    def _renew(self, key: str) -> str:
        self.release(key)
        return self.open_key()
