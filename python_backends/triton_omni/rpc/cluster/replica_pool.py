"""Presents any number of a stage's replicas as one worker."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from triton_omni.api.errors import Cancelled, Reason, RequestError, StageFailed
from triton_omni.jobs.messages import (
    DenoiseJob,
    Displaced,
    Emit,
    Ending,
    Event,
    Failed,
    Finished,
    ImageSpanJob,
    TextJob,
)
from triton_omni.rpc.cluster.connection import ReplicaConnection
from triton_omni.rpc.cluster.routing import Router
from triton_omni.runtime.metrics import Metric, Metrics
from triton_omni.runtime.threads import Inbox, spawn

_TICK_S = 0.1
_REASONS_SHOWN = 3

_Job = TextJob | ImageSpanJob | DenoiseJob


@dataclass
class _Task:
    job: _Job
    emit: Emit
    arrived: float
    replica: ReplicaConnection | None = None
    aborted: bool = False


class ReplicaPool:
    """All its state belongs to one thread, as a replica calls back with its own lock held."""

    def __init__(
        self,
        stage: str,
        members: Callable[[], Mapping[str, ReplicaConnection]],
        metrics: Metrics,
        wait_s: float = 4,
    ) -> None:
        """`members` returns the current replicas. If none takes work, a job waits for up to `wait_s`."""
        self._stage, self._members, self._metrics, self._wait_s = stage, members, metrics, wait_s
        self._router = Router()
        self._tasks: dict[str, _Task] = {}  # in order of arrival
        self._inbox: Inbox[_Task | Ending | str | None] = Inbox()
        metrics.record(Metric.JOBS_DISPLACED_TOTAL, 0, stage=stage)
        self._route()
        self._thread = spawn(f"{stage}-replicas", self._loop)

    def submit(self, job: _Job, emit: Emit) -> None:
        self._inbox.put(_Task(job, emit, time.monotonic()))

    def abort(self, job_id: str) -> None:
        self._inbox.put(job_id)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def count(self) -> int:
        return max(1, sum(not replica.unavailable for replica in self._members().values()))

    def outage(self) -> StageFailed | None:
        """Return the error that a new job would get if no replica takes work, or else None."""
        reasons = {name: replica.unavailable for name, replica in self._members().items()}
        return None if None in reasons.values() else self._no_replica()

    def _no_replica(self) -> StageFailed:
        reasons = [f"{name}: {replica.unavailable}" for name, replica in self._members().items()]
        shown = "; ".join(reasons[:_REASONS_SHOWN]) or "its URL resolves to no address"
        return StageFailed(f"{self._stage}: no replica takes work: {shown}")

    def _loop(self) -> None:
        while None not in (items := self._inbox.take_all(_TICK_S)):
            for item in items:
                if isinstance(item, _Task):
                    self._tasks[item.job.id] = item
                elif isinstance(item, str):
                    self._abort(item)
                elif item:
                    self._end(self._as_displaced(item))
            self._route()

    def _route(self) -> None:
        members, now = self._members(), time.monotonic()
        usable = {name: replica.other_jobs for name, replica in members.items() if not replica.unavailable}
        placed = Counter(task.replica.name for task in self._tasks.values() if task.replica)
        for task in [each for each in self._tasks.values() if not each.replica]:
            if usable:
                jobs = {name: placed[name] + other_jobs for name, other_jobs in usable.items()}
                name = self._router.choose(jobs, _dit_reads(task.job))
                placed[name] += 1
                task.replica = members[name]
                job = replace(task.job, timeout_s=task.job.timeout_s - (now - task.arrived))
                task.replica.submit(job, partial(self._hear, task))
            elif now >= task.arrived + self._wait_s:
                self._fail(task.job.id, self._no_replica())
        self._metrics.record(Metric.REPLICAS, len(usable), stage=self._stage)
        if self._stage == "dit":  # an AR stage runs its jobs in one batch, and counts its own queue
            # More replicas would start all jobs sooner, except for one on each replica.
            self._metrics.record(Metric.REQUESTS_WAITING, len(self._tasks) - len(placed), stage=self._stage)

    def _hear(self, task: _Task, event: Event) -> None:
        if isinstance(event, Ending):
            self._inbox.put(event)
        else:
            task.emit(event)

    def _abort(self, job_id: str) -> None:
        if task := self._tasks.get(job_id):
            task.aborted = True
            if task.replica:
                task.replica.abort(job_id)
            else:
                self._fail(job_id, Cancelled("the job was aborted"))

    def _as_displaced(self, ending: Ending) -> Ending:
        """Turn a failure that is the replica's fault into `Displaced`, so that the job is tried again."""
        task = self._tasks[ending.job_id]
        if (replica := task.replica) is None or task.aborted or not isinstance(ending, Failed):
            return ending
        error = ending.failure.error
        if error.reason in (Reason.STORE_DOWN, Reason.STORE_FULL, Reason.RANK_LOST):
            replica.suspend(error.detail.removeprefix(f"{self._stage}: "))
        elif not (error.reason is Reason.DRAINING or isinstance(ending, Displaced)):
            return ending
        self._metrics.record(Metric.JOBS_DISPLACED_TOTAL, stage=self._stage)
        return Displaced(ending.job_id, ending.failure)

    def _fail(self, job_id: str, error: RequestError) -> None:
        self._end(Failed.of(job_id, error))

    def _end(self, ending: Ending) -> None:
        task = self._tasks.pop(ending.job_id)
        if isinstance(task.job, ImageSpanJob) and isinstance(ending, Finished) and ending.ticket:
            assert task.replica
            self._router.keep(task.replica.name, ending.ticket.blob.key)
        task.emit(ending)


def _dit_reads(job: _Job) -> list[str]:
    """Return the keys of the spans that a DiT job reads. An AR stage keeps no spans."""
    if isinstance(job, DenoiseJob):
        return [ticket.blob.key for prefix in job.branches.values() for ticket in prefix]
    return [ticket.blob.key for ticket in job.prefix] if isinstance(job, ImageSpanJob) else []
