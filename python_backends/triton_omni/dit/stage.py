"""Shares the device one step at a time, image spans first, so that a long picture blocks nobody."""

import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from triton_omni.bagel.geometry import Size
from triton_omni.bagel.layers.kernels import on_device
from triton_omni.bagel.models import ImageModel
from triton_omni.dit.context import SpanPass, make_contexts
from triton_omni.dit.stopwatch import Stopwatch
from triton_omni.dit.work import Turn, denoise, image_span
from triton_omni.errors import Cancelled, RequestError, Timeout, blame
from triton_omni.inbox import Inbox
from triton_omni.jobs import DenoiseJob, Emit, Failed, Finished, ImageSpanJob
from triton_omni.kv.copies import Mark, report_if_broken
from triton_omni.kv.streams import StageStream
from triton_omni.kv.tensors import SpanStore
from triton_omni.kv.ticket import slot_count
from triton_omni.metrics import Metric, Metrics

_log = logging.getLogger(__name__)

# Started pictures hold KV on the device: together at most this many tokens, 7.5 GB for BAGEL-7B.
HELD_TOKENS = 1 << 17


@dataclass
class _Task:
    job: ImageSpanJob | DenoiseJob
    emit: Emit
    steps: Iterator[Turn]
    watch: Stopwatch
    tokens: int  # held from its first step on
    deadline: float
    waiting_since: float


class DitStage:
    def __init__(self, model: ImageModel, spans: SpanStore, metrics: Metrics) -> None:
        self._model, self._spans, self._metrics = model, spans, metrics
        self._stream = StageStream(model.markers.device)
        with (
            torch.no_grad(),
            on_device(model.markers.device),
        ):  # a stage that cannot compute must not be ready
            trial = SpanPass(model, make_contexts(model, [([], 0)], 2))
            trial.run(model.image_expert, model.markers[None], kv_only=False)
        self._last_turn = Mark(model.markers.device)
        self._last_turn.wait()
        self._tasks: dict[str, _Task] = {}  # in order of arrival
        self._record_waiting()
        self._inbox: Inbox[_Task | str | None] = Inbox()
        self._thread = threading.Thread(target=self._loop, name="dit", daemon=True)
        self._thread.start()

    def submit(self, job: ImageSpanJob | DenoiseJob, emit: Emit) -> None:
        watch, now = Stopwatch(self._model.markers.device), time.monotonic()
        steps: Iterator[Turn]
        if isinstance(job, ImageSpanJob):
            steps, tokens = image_span(job, self._model, self._spans, watch), 0
        else:
            patches = Size(*job.size).patches(self._model.config.latent_stride)
            steps = denoise(job, self._model, self._spans, watch)
            tokens = sum(slot_count(prefix) + patches for prefix in set(job.branches.values()))
        self._inbox.put(_Task(job, emit, steps, watch, tokens, now + job.timeout_s, now))

    def abort(self, job_id: str) -> None:
        self._inbox.put(job_id)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    @torch.no_grad()
    def _loop(self) -> None:
        self._stream.adopt()
        while self._read_inbox():
            self._expire()
            if self._tasks:
                self._step(self._choose())
            self._record_waiting()
        for job_id in list(self._tasks):
            self._fail(job_id, Cancelled("the DiT stage was closed"))

    def _record_waiting(self) -> None:
        waiting = max(len(self._tasks) - 1, 0)  # all but one would run sooner with more replicas
        self._metrics.record(Metric.REQUESTS_WAITING, waiting, stage="dit")

    def _read_inbox(self) -> bool:
        items = self._inbox.take_all(0 if self._tasks else 60)
        for item in items:
            if isinstance(item, _Task):
                self._tasks[item.job.id] = item
            elif item in self._tasks:
                self._fail(item, Cancelled("the job was aborted"))
        return None not in items

    def _expire(self) -> None:
        now = time.monotonic()
        for job_id in [job_id for job_id, task in self._tasks.items() if task.deadline <= now]:
            self._fail(job_id, Timeout("dit: the deadline passed"))

    def _choose(self) -> _Task:
        """The oldest image span; else, of the oldest pictures that fit the device, who waited longest."""
        fitting: list[_Task] = []
        held = 0
        for task in self._tasks.values():
            if isinstance(task.job, ImageSpanJob):
                return task
            held += task.tokens
            if held <= HELD_TOKENS or not fitting:
                fitting.append(task)
        return min(fitting, key=lambda task: task.waiting_since)

    def _step(self, task: _Task) -> None:
        self._record_waiting()
        task.watch.queued_s += time.monotonic() - task.waiting_since
        try:
            events = next(task.steps)
            # One turn stays queued, so that a GPU never idles; more would delay aborts and newcomers.
            earlier, self._last_turn = self._last_turn, Mark(self._model.markers.device)
            earlier.wait()
        except Exception as error:
            if not isinstance(error, RequestError):
                _log.exception("request %s failed in the DiT stage", task.job.request_id)
                report_if_broken(self._model.markers.device)
            self._fail(task.job.id, blame("dit", error))
            return
        task.waiting_since = time.monotonic()
        if isinstance(events[-1], Finished):
            del self._tasks[task.job.id]
        for event in events:
            task.emit(event)

    def _fail(self, job_id: str, error: RequestError) -> None:
        self._tasks.pop(job_id).emit(Failed(job_id, str(error)))
