"""Shares the device one step at a time, image spans first, so that a long picture blocks nobody.

One thread decides, and owns the tasks. Another computes, and every load and save has one of its own.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from triton_omni.bagel.geometry import Size
from triton_omni.bagel.layers.kernels import on_device
from triton_omni.bagel.models import ImageModel
from triton_omni.dit.context import SpanPass, make_contexts
from triton_omni.dit.resident import ResidentSpans
from triton_omni.dit.stopwatch import Stopwatch
from triton_omni.dit.work import DenoiseWork, ImageSpanWork, Turn
from triton_omni.errors import Cancelled, RequestError, Timeout, blame
from triton_omni.inbox import Inbox
from triton_omni.jobs import DenoiseJob, Emit, Failed, Finished, ImageSpanJob
from triton_omni.kv.copies import Mark, report_if_broken
from triton_omni.kv.streams import StageStream
from triton_omni.kv.tensors import SpanStore
from triton_omni.kv.ticket import slot_count
from triton_omni.metrics import Metric, Metrics
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

# Started pictures hold KV on the device: together at most this many tokens, 7.5 GB for BAGEL-7B.
HELD_TOKENS = 1 << 17
# The stage's own spans stay there too: 1.9 GB, which is three 1024² sources.
RESIDENT_TOKENS = 1 << 15
# A started image span holds its prefix, and then itself until it is saved.
STARTED_SPANS = 4

_LONGEST_WAIT_S = 60

_Outcome = Iterator[Turn] | Turn | Finished | Failed  # of a load, a turn, a save, or any of them


def resident_tokens(settings: Settings) -> int:
    """Whoever shrinks the AR pool is short of memory."""
    return min(RESIDENT_TOKENS, settings.kv_cache_tokens or RESIDENT_TOKENS)


@dataclass(eq=False)
class _Task:
    job: ImageSpanJob | DenoiseJob
    emit: Emit
    load: Callable[[], Iterator[Turn]]
    watch: Stopwatch
    tokens: int  # a picture's, held from its load to its last turn
    deadline: float
    waiting_since: float
    turns: Iterator[Turn] | None = None  # once it is loaded
    busy: bool = False  # on another thread
    ended: bool = False


class DitStage:
    def __init__(
        self, model: ImageModel, spans: SpanStore, metrics: Metrics, budget_tokens: int = RESIDENT_TOKENS
    ) -> None:
        self._model, self._metrics, self._device = model, metrics, model.markers.device
        self._spans = ResidentSpans(spans, self._device, budget_tokens)
        self._stream = StageStream(self._device)
        with torch.no_grad(), on_device(self._device):  # a stage that cannot compute must not be ready
            trial = SpanPass(model, make_contexts(model, [([], 0)], 2))
            trial.run(model.image_expert, model.markers[None], kv_only=False)
        self._last_turn = Mark(self._device)
        self._last_turn.wait()
        self._tasks: list[_Task] = []  # in order of arrival
        self._computing: _Task | None = None
        self._record_waiting()
        self._inbox: Inbox[_Task | tuple[_Task, _Outcome] | str | None] = Inbox()
        self._runner = ThreadPoolExecutor(1, "dit-runner")
        self._thread = threading.Thread(target=self._loop, name="dit-scheduler", daemon=True)
        self._thread.start()

    def submit(self, job: ImageSpanJob | DenoiseJob, emit: Emit) -> None:
        watch, now = Stopwatch(self._device), time.monotonic()
        if isinstance(job, ImageSpanJob):
            load, tokens = ImageSpanWork(job, self._model, self._spans, watch).load, 0
        else:
            patches = Size(*job.size).patches(self._model.config.latent_stride)
            load = DenoiseWork(job, self._model, self._spans, watch).load
            tokens = sum(slot_count(prefix) + patches for prefix in set(job.branches.values()))
        self._inbox.put(_Task(job, emit, load, watch, tokens, now + job.timeout_s, now))

    def abort(self, job_id: str) -> None:
        self._inbox.put(job_id)

    def close(self) -> None:
        """This waits for a turn that is under way, and for no copy."""
        self._inbox.put(None)
        self._thread.join()
        self._runner.shutdown()

    # The scheduler's thread

    def _loop(self) -> None:
        while self._read_inbox():
            self._expire()
            # An ended job keeps its room until its copy or turn lets go of the memory.
            self._tasks = [task for task in self._tasks if task.busy or not task.ended]
            self._record_waiting()
            self._start_loads()
            self._start_turn()
        for task in self._tasks:
            self._fail(task, Cancelled("the DiT stage was closed"))

    def _record_waiting(self) -> None:
        jobs = sum(not task.ended for task in self._tasks)
        # All but one would run sooner with more replicas.
        self._metrics.record(Metric.REQUESTS_WAITING, max(jobs - 1, 0), stage="dit")

    def _read_inbox(self) -> bool:
        now = time.monotonic()
        wait_s = min([_LONGEST_WAIT_S, *(task.deadline - now for task in self._tasks if not task.ended)])
        items = self._inbox.take_all(wait_s)
        for item in items:
            if isinstance(item, _Task):
                self._tasks.append(item)
            elif isinstance(item, tuple):
                self._hear(*item)
            else:
                for task in self._tasks:
                    if task.job.id == item:
                        self._fail(task, Cancelled("the job was aborted"))
        return None not in items

    def _hear(self, task: _Task, outcome: _Outcome) -> None:
        task.busy, task.waiting_since = False, time.monotonic()
        if task is self._computing:
            self._computing = None
        if task.ended:
            return
        if isinstance(outcome, Finished | Failed):
            self._end(task, outcome)
        elif isinstance(outcome, list):
            for event in outcome:
                task.emit(event)
        elif isinstance(outcome, Iterator):
            task.turns = outcome
        else:
            task.turns, task.tokens = None, 0
            self._start_copy(task, outcome)

    def _expire(self) -> None:
        now = time.monotonic()
        for task in self._tasks:
            if task.deadline <= now:
                self._fail(task, Timeout("dit: the deadline passed"))

    def _start_loads(self) -> None:
        """For the oldest image spans, and the oldest pictures that fit the device."""
        spans = held = 0
        for task in self._tasks:
            if isinstance(task.job, ImageSpanJob):
                spans += 1
                fits = spans <= STARTED_SPANS
            else:
                fits = not held or held + task.tokens <= HELD_TOKENS
                held += task.tokens
            if fits and task.turns is None and not task.busy:
                self._start_copy(task, task.load)

    def _start_turn(self) -> None:
        """Of the loaded tasks, the oldest image span; else the picture that has waited longest."""
        loaded = [task for task in self._tasks if task.turns is not None]
        if self._computing or not loaded:
            return
        spans = (task for task in loaded if isinstance(task.job, ImageSpanJob))
        task = self._computing = next(spans, None) or min(loaded, key=lambda task: task.waiting_since)
        self._runner.submit(self._hand_over(task, lambda: self._step(task)))

    def _start_copy(self, task: _Task, copy: Callable[[], _Outcome]) -> None:
        """A thread each, so that a copy that is stuck delays no other."""
        threading.Thread(target=self._hand_over(task, copy), name="dit-transfer", daemon=True).start()

    def _hand_over(self, task: _Task, work: Callable[[], _Outcome]) -> Callable[[], None]:
        """Return what another thread must run. The task is busy until that has reported."""
        task.busy = True
        task.watch.queued_s += time.monotonic() - task.waiting_since
        return lambda: self._inbox.put((task, self._attempt(task, work)))

    def _fail(self, task: _Task, error: RequestError) -> None:
        if not task.ended:
            self._end(task, Failed(task.job.id, str(error)))

    def _end(self, task: _Task, ending: Finished | Failed) -> None:
        task.ended = True
        task.emit(ending)

    # The other threads

    def _attempt(self, task: _Task, work: Callable[[], _Outcome]) -> _Outcome:
        try:
            self._stream.adopt()
            return work()
        except Exception as error:
            if not isinstance(error, RequestError):
                _log.exception("request %s failed in the DiT stage", task.job.request_id)
                report_if_broken(self._device)
            return Failed(task.job.id, str(blame("dit", error)))

    @torch.no_grad()
    def _step(self, task: _Task) -> Turn:
        assert task.turns is not None
        turn = next(task.turns)
        # One turn stays queued, so that a GPU never idles; more would delay aborts and newcomers.
        earlier, self._last_turn = self._last_turn, Mark(self._device)
        earlier.wait()
        return turn
