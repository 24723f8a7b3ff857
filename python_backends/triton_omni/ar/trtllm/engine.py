"""The AR stage on TensorRT-LLM: a task for each job, on one event loop, and one place where jobs end."""

import asyncio
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from triton_omni.ar.contract import why_unrunnable
from triton_omni.ar.foreign_pool import blocks_for
from triton_omni.ar.trtllm.limits import Limits
from triton_omni.ar.trtllm.room import Room
from triton_omni.ar.trtllm.run import Run, Services, Silence
from triton_omni.errors import Cancelled, RequestError, StageFailed, Timeout, blame
from triton_omni.jobs import Emit, Failed, Finished, TextJob
from triton_omni.kv.ticket import slot_count
from triton_omni.metrics import Metric

_log = logging.getLogger(__name__)

_CLOSE_S = 10


@dataclass
class _Open:
    run: Run
    task: asyncio.Task[Finished]
    deadline: asyncio.TimerHandle
    cut_short: RequestError | None = None


class TrtllmEngine:
    def __init__(self, services: Services, limits: Limits, vocabulary: int) -> None:
        self._services, self._limits, self._vocabulary = services, limits, vocabulary
        self._room = Room(limits)
        self._open: dict[str, _Open] = {}
        self._admit()
        services.metrics.record(Metric.STALE_COMPLETIONS_TOTAL, 0)
        self._lock, self._closed = threading.Lock(), False
        self._silence: Silence | None = None
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="ar-trtllm", daemon=True)
        self._thread.start()

    def submit(self, job: TextJob, emit: Emit) -> None:
        refusal = self._refusal(job)
        if refusal or not self._post(lambda: self._start(job, emit)):
            emit(Failed(job.id, str(StageFailed(f"ar: {refusal or 'the engine has stopped'}"))))

    def abort(self, job_id: str) -> None:
        self._post(lambda: self._cut_short(job_id, Cancelled("the job was aborted")))

    def close(self) -> None:
        self._stop()
        self._thread.join(_CLOSE_S)
        # The library waits for its executor without a limit.
        closing = threading.Thread(target=self._close_library, name="ar-trtllm-close", daemon=True)
        closing.start()
        closing.join(_CLOSE_S)

    def _close_library(self) -> None:
        try:
            self._services.library.close()
        except Exception:
            _log.exception("TensorRT-LLM failed to shut down")

    def _refusal(self, job: TextJob) -> str | None:
        if reason := why_unrunnable(job, self._vocabulary):
            return reason
        if _tokens(job) > self._limits.job_tokens:
            return (
                f"a job of {_tokens(job)} tokens exceeds the pool or the context, {self._limits.job_tokens}"
            )
        return None

    def _post(self, call: Callable[[], None]) -> bool:
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(call)
            return not self._closed

    def _stop(self) -> None:
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(self._stopping.set)
            self._closed = True

    # On the loop's thread

    def _serve(self) -> None:
        self._loop.run_until_complete(self._until_stopped())
        self._loop.close()
        if self._silence:
            raise self._silence  # a model that loses a thread exits, and `serve` starts another

    async def _until_stopped(self) -> None:
        await self._stopping.wait()
        error = blame("ar", self._silence) if self._silence else Cancelled("the AR stage was closed")
        for job_id in list(self._open):
            self._cut_short(job_id, error)
        if self._open:
            await asyncio.wait([entry.task for entry in self._open.values()])

    def _start(self, job: TextJob, emit: Emit) -> None:
        run, late = Run(job, emit, self._services), Timeout("ar: the deadline passed")
        task = self._loop.create_task(run.complete())
        # A callback, as a task that is cancelled before its first step runs none of its own code.
        task.add_done_callback(lambda _: self._end(job.id))
        deadline = self._loop.call_later(job.timeout_s, self._cut_short, job.id, late)
        self._open[job.id] = _Open(run, task, deadline)
        self._room.join(job.id, blocks_for(_tokens(job)))
        self._admit()

    def _cut_short(self, job_id: str, error: RequestError) -> None:
        if (entry := self._open.get(job_id)) and not entry.cut_short:
            entry.cut_short = error
            entry.task.cancel()

    def _end(self, job_id: str) -> None:
        entry = self._open.pop(job_id)
        entry.deadline.cancel()
        self._room.leave(job_id)
        self._admit()  # first, so that whoever hears of the ending finds its blocks free
        try:
            ending: Finished | Failed = entry.task.result()
        except asyncio.CancelledError:
            ending = Failed(job_id, str(entry.cut_short))
        except Exception as error:
            if isinstance(error, Silence):
                self._silence = error
                self._stop()
            elif not isinstance(error, RequestError):
                _log.exception("request %s failed in TensorRT-LLM", entry.run.job.request_id)
            ending = Failed(job_id, str(entry.cut_short or blame("ar", error)))
        entry.run.emit(ending)

    def _admit(self) -> None:
        for job_id in self._room.admit():
            self._open[job_id].run.admitted.set()
        self._services.metrics.record(Metric.KV_BLOCKS_IN_USE, self._room.blocks_in_use)
        self._services.metrics.record(Metric.REQUESTS_WAITING, self._room.waiting, stage="ar")


def _tokens(job: TextJob) -> int:
    return slot_count(job.prefix) + len(job.ids) + (job.decoding.max_tokens if job.decoding else 1)
