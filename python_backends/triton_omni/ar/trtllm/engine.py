"""The AR stage on TensorRT-LLM. Each job is a task on one event loop, and every job ends in `_end`."""

import asyncio
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from triton_omni.api.errors import Cancelled, RequestError, StageFailed, Timeout, blame
from triton_omni.ar.contract import why_unrunnable
from triton_omni.ar.trtllm.job_runner import EngineParts, ExecutorHung, JobRunner
from triton_omni.ar.trtllm.limits import TOKENS_PER_BLOCK, Limits
from triton_omni.bagel.spec.config import blocks_for
from triton_omni.jobs.messages import Emit, Failed, Finished, TextJob
from triton_omni.jobs.ticket import slot_count
from triton_omni.runtime.metrics import Metric
from triton_omni.runtime.threads import spawn

_log = logging.getLogger(__name__)

_CLOSE_S = 10


@dataclass
class _OpenJob:
    runner: JobRunner
    blocks: int
    task: asyncio.Task[Finished]
    deadline: asyncio.TimerHandle
    cut_short: RequestError | None = None


class TrtllmEngine:
    def __init__(self, parts: EngineParts, limits: Limits, vocabulary: int) -> None:
        self._parts, self._limits, self._vocabulary = parts, limits, vocabulary
        self._open: dict[str, _OpenJob] = {}  # in order of arrival
        self._admit()
        parts.metrics.record(Metric.STALE_COMPLETIONS_TOTAL, 0)
        self._lock, self._closed = threading.RLock(), False
        self._hung: ExecutorHung | None = None
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = spawn("ar-trtllm", self._serve)

    def submit(self, job: TextJob, emit: Emit) -> None:
        refusal = self._refusal(job)
        if refusal or not self._post(lambda: self._start(job, emit)):
            emit(Failed.of(job.id, StageFailed(f"ar: {refusal or 'the engine has stopped'}")))

    def abort(self, job_id: str) -> None:
        self._post(lambda: self._cut_short(job_id, Cancelled("the job was aborted")))

    def close(self) -> None:
        self._stop()
        self._thread.join(_CLOSE_S)
        # The library waits for its executor without a limit.
        spawn("ar-trtllm-close", self._close_client).join(_CLOSE_S)

    def _close_client(self) -> None:
        try:
            self._parts.client.close()
        except Exception:
            _log.exception("TensorRT-LLM failed to shut down")

    def _refusal(self, job: TextJob) -> str | None:
        tokens, most = _tokens(job), self._limits.job_tokens
        too_long = f"a job of {tokens} tokens exceeds the pool or the context, {most}"
        return why_unrunnable(job, self._vocabulary) or (too_long if tokens > most else None)

    def _post(self, call: Callable[[], None]) -> bool:
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(call)
            return not self._closed

    def _stop(self) -> None:
        with self._lock:
            self._post(self._stopping.set)
            self._closed = True

    # On the loop's thread

    def _serve(self) -> None:
        self._loop.run_until_complete(self._until_stopped())
        self._loop.close()
        if self._hung:
            raise self._hung  # a model that loses a thread exits, and `serve` starts another

    async def _until_stopped(self) -> None:
        await self._stopping.wait()
        error = blame("ar", self._hung) if self._hung else Cancelled("the AR stage was closed")
        for job_id in list(self._open):
            self._cut_short(job_id, error)
        if self._open:
            await asyncio.wait([entry.task for entry in self._open.values()])

    def _start(self, job: TextJob, emit: Emit) -> None:
        runner, late = JobRunner(job, emit, self._parts), Timeout("ar: the deadline passed")
        task = self._loop.create_task(runner.complete())
        # A callback ends the job, as a task that is cancelled before it starts runs none of its own code.
        task.add_done_callback(lambda _: self._end(job.id))
        deadline = self._loop.call_later(job.timeout_s, self._cut_short, job.id, late)
        self._open[job.id] = _OpenJob(runner, blocks_for(_tokens(job), TOKENS_PER_BLOCK), task, deadline)
        self._admit()

    def _cut_short(self, job_id: str, error: RequestError) -> None:
        if (entry := self._open.get(job_id)) and not entry.cut_short:
            entry.cut_short = error
            entry.task.cancel()

    def _end(self, job_id: str) -> None:
        entry = self._open.pop(job_id)
        entry.deadline.cancel()
        self._admit()  # before the ending is sent, so that its receiver finds the blocks free
        try:
            ending: Finished | Failed = entry.task.result()
        except asyncio.CancelledError:
            assert entry.cut_short
            ending = Failed.of(job_id, entry.cut_short)
        except Exception as error:
            if isinstance(error, ExecutorHung):
                self._hung = error
                self._stop()
            ending = Failed.of(job_id, entry.cut_short or blame("ar", error, entry.runner.job.request_id))
        entry.runner.emit(ending)

    def _admit(self) -> None:
        """Admit the oldest jobs that fit the limits together. Each reserves all of its blocks at once.

        The library would queue jobs too, but each would wait there with its whole prefix in memory.
        """
        jobs = blocks = 0
        for entry in self._open.values():
            if jobs == self._limits.jobs or blocks + entry.blocks > self._limits.blocks:
                break
            entry.runner.admitted.set()
            jobs, blocks = jobs + 1, blocks + entry.blocks
        self._parts.metrics.record(Metric.KV_BLOCKS_IN_USE, blocks)
        self._parts.metrics.record(Metric.REQUESTS_WAITING, len(self._open) - jobs, stage="ar")


def _tokens(job: TextJob) -> int:
    return slot_count(job.prefix) + len(job.ids) + (job.decoding.max_tokens if job.decoding else 1)
