"""Carries out the scheduler's decisions, one step at a time, so that a long picture blocks nobody.

One thread decides, and owns the tasks. Another computes, and every load and save has one of its own.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from triton_omni.api.errors import Cancelled, RequestError, SetupError, StageFailed, blame
from triton_omni.bagel.layers.kernels import on_device
from triton_omni.bagel.linear.low_rank import ScaledAdapter
from triton_omni.bagel.model.models import ImageModel
from triton_omni.device.copies import DeviceEvent, report_if_broken
from triton_omni.device.streams import StageStream
from triton_omni.dit.adapters import AdapterCache
from triton_omni.dit.parallel.group import RankGroup
from triton_omni.dit.pass_graphs import PassGraphs
from triton_omni.dit.scheduler import DitScheduler, Fail, Phase, Start
from triton_omni.dit.span_pass import MakePass, SpanPass, make_branch_kvs
from triton_omni.dit.stopwatch import Stopwatch
from triton_omni.dit.vae_memory import forbid_other_convolutions
from triton_omni.dit.work import DenoiseWork, ImageSpanWork, Turn
from triton_omni.jobs.messages import DenoiseJob, Emit, Failed, Finished, ImageSpanJob
from triton_omni.jobs.ticket import slot_count
from triton_omni.kv.store import ABANDONED
from triton_omni.kv.tensors import SpanStore
from triton_omni.runtime.metrics import Metric, Metrics
from triton_omni.runtime.threads import Inbox, report_crash, spawn, spawn_copy

_LONGEST_WAIT_S = 60
_start_copy = partial(spawn_copy, "dit-transfer")

_Outcome = Iterator[Turn] | Turn | Finished | Failed  # of a load, a turn, a save, or any of them


@dataclass(eq=False)
class _Task:
    job: ImageSpanJob | DenoiseJob
    emit: Emit
    load: Callable[[], Iterator[Turn]]
    watch: Stopwatch
    waiting_since: float
    turns: Iterator[Turn] | None = None  # once it is loaded
    ended: threading.Event = field(default_factory=threading.Event)


class _Lap(NamedTuple):
    """A turn's time on the device."""

    for_span: bool
    start: DeviceEvent
    end: DeviceEvent


class DitStage:
    def __init__(
        self,
        model: ImageModel,
        spans: SpanStore,
        adapters: AdapterCache,
        metrics: Metrics,
        group: RankGroup | None = None,
        held_tokens: int | None = None,
        graphs: PassGraphs | None = None,
    ) -> None:
        """With a `group`, which has started, every pass is split over its ranks. The stage closes it."""
        self._model, self._metrics, self._device = model, metrics, model.markers.device
        self._spans, self._adapters = spans, adapters
        self._stream = StageStream(self._device, captures=graphs is not None)
        if self._device.type == "cuda":
            forbid_other_convolutions()
        with torch.no_grad(), on_device(self._device):  # a stage that cannot compute must not be ready
            trial = SpanPass(model, make_branch_kvs(model, [([], 0)], 2))
            for lora in None, *map(ScaledAdapter, model.image_expert.adapters.values()):
                trial.run(model.image_expert, model.markers[None], lora)
        (warm := DeviceEvent(self._device)).wait()
        self._last_lap = _Lap(False, warm, warm)
        self._scheduler = DitScheduler(held_tokens)
        self._tasks: dict[str, _Task] = {}  # as long as the scheduler knows them
        metrics.record(Metric.REQUESTS_WAITING, 0, stage="dit")
        self._inbox: Inbox[_Task | tuple[_Task, _Outcome] | _Lap | StageFailed | str | None] = Inbox()
        self._group = group
        self._make_pass: MakePass = group.make_pass if group else SpanPass
        if group:
            group.on_loss = self._inbox.put
        self._runner = ThreadPoolExecutor(1, "dit-runner")
        self._runner.submit(self._stream.adopt)  # starts its thread
        if graphs:
            self._runner.submit(graphs.check, model).result()
            self._make_pass = graphs.make_pass
        self._thread = spawn("dit-scheduler", self._loop)

    def submit(self, job: ImageSpanJob | DenoiseJob, emit: Emit) -> None:
        watch = Stopwatch(self._device)
        if isinstance(job, ImageSpanJob):
            load = ImageSpanWork(job, self._model, self._spans, self._adapters, watch, self._make_pass).load
        else:
            load = DenoiseWork(job, self._model, self._spans, self._adapters, watch, self._make_pass).load
        self._inbox.put(_Task(job, emit, load, watch, time.monotonic()))

    def abort(self, job_id: str) -> None:
        self._inbox.put(job_id)

    def close(self) -> None:
        """This waits for a turn that is under way, and for no copy."""
        self._inbox.put(None)
        self._thread.join()
        self._runner.shutdown()
        if self._group:
            self._group.close()

    # The scheduler's thread

    def _loop(self) -> None:
        while self._read_inbox():
            decisions = self._scheduler.advance(time.monotonic())
            # The autoscaler reads this: every job but one would run sooner with more replicas.
            self._metrics.record(Metric.REQUESTS_WAITING, max(self._scheduler.open_jobs - 1, 0), stage="dit")
            for decision in decisions:
                self._carry_out(decision)
            self._tasks = {job_id: task for job_id, task in self._tasks.items() if job_id in self._scheduler}
        for task in self._tasks.values():
            self._end(task, Failed.of(task.job.id, Cancelled("the DiT stage was closed")))

    def _read_inbox(self) -> bool:
        items = self._inbox.take_all(min(_LONGEST_WAIT_S, self._scheduler.next_deadline - time.monotonic()))
        for item in items:
            if isinstance(item, _Task):
                self._add(item)
            elif isinstance(item, _Lap):
                self._scheduler.charge(item.end.seconds_since(item.start), for_span=item.for_span)
            elif isinstance(item, tuple):
                self._hear(*item)
            elif isinstance(item, StageFailed):  # a rank is lost, and with it any turn that is on the device
                for job_id in self._tasks:
                    self._abort(job_id, blame("dit", item))
            elif item:
                self._abort(item, Cancelled("the job was aborted"))
        return None not in items

    def _abort(self, job_id: str, error: RequestError) -> None:
        if job_id in self._scheduler:
            self._scheduler.abort(job_id)
            self._end(self._tasks[job_id], Failed.of(job_id, error))

    def _add(self, task: _Task) -> None:
        job, deadline = task.job, task.waiting_since + task.job.timeout_s
        if outage := self._group and self._group.outage:
            self._end(task, Failed.of(job.id, blame("dit", outage)))
            return
        self._tasks[job.id] = task
        if isinstance(job, ImageSpanJob):
            self._scheduler.add_span(job.id, deadline)
            return
        tokens = sum(slot_count(prefix) + job.work.patches for prefix in set(job.branches.values()))
        self._scheduler.add_picture(job.id, deadline, job.work, tokens, job.priority, job.group)

    def _hear(self, task: _Task, outcome: _Outcome) -> None:
        job_id, task.waiting_since = task.job.id, time.monotonic()
        if task.ended.is_set():
            self._scheduler.released(job_id)
        elif isinstance(outcome, Failed):
            self._scheduler.released(job_id)
            self._end(task, outcome)
        elif isinstance(outcome, Finished):
            self._scheduler.finished(job_id, outcome.seconds)
            self._end(task, outcome)
        elif isinstance(outcome, list):
            self._scheduler.ready(job_id, outcome[-1].step)
            for event in outcome:
                task.emit(event)
        elif isinstance(outcome, Iterator):
            self._scheduler.ready(job_id)
            task.turns = outcome
        else:
            self._scheduler.saving(job_id)
            task.turns = None
            self._hand_over(task, outcome, _start_copy)

    def _carry_out(self, decision: Start | Fail) -> None:
        task = self._tasks[decision.job_id]
        if isinstance(decision, Fail):
            self._end(task, Failed.of(*decision))
        elif decision.phase is Phase.LOADING:
            self._hand_over(task, task.load, _start_copy)
        else:
            self._hand_over(task, lambda: self._step(task), self._runner.submit)

    def _hand_over(
        self, task: _Task, work: Callable[[], _Outcome], start: Callable[[Callable[[], None]], object]
    ) -> None:
        task.watch.queued_s += time.monotonic() - task.waiting_since
        try:
            start(lambda: self._inbox.put((task, self._attempt(task, work))))
        except RuntimeError as error:  # the host has no thread to spare
            self._inbox.put((task, Failed.of(task.job.id, blame("dit", error, task.job.request_id))))

    def _end(self, task: _Task, ending: Finished | Failed) -> None:
        if not task.ended.is_set():
            task.ended.set()
            task.emit(ending)

    # The other threads

    def _attempt(self, task: _Task, work: Callable[[], _Outcome]) -> _Outcome:
        try:
            self._stream.adopt()
            ABANDONED.set(task.ended)
            return work()
        except Exception as error:
            if isinstance(error, SetupError):  # a capture has failed, and left torch's allocator unusable
                report_crash(error)
            elif not isinstance(error, RequestError):
                report_if_broken(self._device)
            return Failed.of(task.job.id, blame("dit", error, task.job.request_id))

    @torch.no_grad()
    def _step(self, task: _Task) -> Turn:
        assert task.turns is not None
        start, turn = DeviceEvent(self._device), next(task.turns)
        lap = _Lap(isinstance(task.job, ImageSpanJob), start, DeviceEvent(self._device))
        # One turn stays queued, so that a GPU never idles; more would delay aborts and newcomers.
        earlier, self._last_lap = self._last_lap, lap
        earlier.end.wait()
        self._inbox.put(earlier)
        return turn
