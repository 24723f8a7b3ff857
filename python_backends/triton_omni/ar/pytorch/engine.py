"""Executes the scheduler's decisions. Steps run in order on one thread, and each transfer has its own."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from llguidance import LLTokenizer
from msgspec.structs import replace

from triton_omni.api.errors import Cancelled, RequestError, StageFailed, blame
from triton_omni.ar.contract import Draw, why_unrunnable
from triton_omni.ar.processor import Choice, LogitsProcessor
from triton_omni.ar.pytorch.blocks import BlockPool
from triton_omni.ar.pytorch.messages import (
    Abort,
    Decision,
    DropSwapped,
    Input,
    Install,
    Load,
    MaskDone,
    Save,
    ScheduledChunk,
    Stale,
    Step,
    StepDone,
    SwapIn,
    SwapOut,
    TimedOut,
    TransferDone,
)
from triton_omni.ar.pytorch.padded_runner import PaddedRunner, choose_rows
from triton_omni.ar.pytorch.pool import KvPool, Swapped
from triton_omni.ar.pytorch.runner import Runner
from triton_omni.ar.pytorch.scheduler import Scheduler
from triton_omni.ar.pytorch.sequence import CHUNK_TOKENS
from triton_omni.bagel.model.models import TextModel
from triton_omni.bagel.spec.config import blocks_for
from triton_omni.device.copies import Download, report_if_broken, side_stream
from triton_omni.device.graphs import CudaCapture, eagerly
from triton_omni.device.streams import StageStream
from triton_omni.jobs.messages import Emit, Failed, Finished, SamplingParams, TextJob, Tokens
from triton_omni.jobs.ticket import Ticket
from triton_omni.kv.store import ABANDONED
from triton_omni.kv.tensors import SpanStore
from triton_omni.runtime.metrics import Metric, Metrics
from triton_omni.runtime.threads import Inbox, spawn, spawn_copy
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

_TICK_S = 0.25  # how late an expiry can be noticed


class PyTorchEngine:
    def __init__(
        self,
        model: TextModel,
        vocabulary: LLTokenizer,
        spans: SpanStore,
        settings: Settings,
        metrics: Metrics,
    ) -> None:
        config, weight = model.config.transformer, model.embed_tokens.weight
        self._vocabulary, self._spans, self._metrics = vocabulary, spans, metrics
        self._blocks = BlockPool(blocks_for(settings.pool_tokens(config.context)))
        self._pool = KvPool(config, self._blocks.size, weight.device, weight.dtype)
        self._swapped: dict[str, Swapped] = {}  # only the runner's thread touches it
        self._kernels = str(model.text_expert.kernels)
        self._stream = StageStream(weight.device, urgent=True)  # or each token would wait for two DiT steps
        self._device = ThreadPoolExecutor(1, "ar-runner", self._stream.adopt)
        self._results = ThreadPoolExecutor(1, "ar-results", self._stream.adopt)
        self._runner = self._device.submit(self._start_runner, model, settings).result()
        self._scheduler = Scheduler(
            self._blocks,
            max_batch_tokens=settings.max_batch_tokens,
            steps_in_flight=2 if settings.async_scheduling else 1,
            # A GPU runs a short chunk faster than the host queues it. The other half is for decoding rows.
            chunk_tokens=max(CHUNK_TOKENS, settings.max_batch_tokens // 2 if weight.is_cuda else 0),
        )
        self._record_gauges()
        metrics.record(Metric.STALE_COMPLETIONS_TOTAL, 0)
        metrics.record(Metric.PREEMPTIONS_TOTAL, 0)
        self._emitters: dict[str, Emit] = {}
        self._ended: dict[str, threading.Event] = {}  # for the jobs that have had a transfer
        self._warned_of_stale = False
        self._inbox: Inbox[Input | None] = Inbox()
        self._thread = spawn("ar-scheduler", self._loop)

    def _start_runner(self, model: TextModel, settings: Settings) -> Runner:
        """Call this on the runner's thread, as libraries keep handles and workspaces by thread and stream."""
        runner = Runner(model, self._pool)
        if self._pool.kv.is_cuda:
            capture = CudaCapture() if settings.cuda_graphs else eagerly
            runner = PaddedRunner(model, self._pool, capture, choose_rows(model))
        warm_up = ScheduledChunk("warm-up", (0,), 0, 0, (0, 0), Draw(SamplingParams(1), 0))
        runner.run(Step(0, (warm_up,))).wait()
        return runner

    def submit(self, job: TextJob, emit: Emit) -> None:
        if reason := why_unrunnable(job, self._pool.config.vocabulary):
            emit(Failed.of(job.id, StageFailed(f"ar: {reason}")))
            return
        self._emitters[job.id] = emit
        if processor := LogitsProcessor.of(job.decoding, self._vocabulary):
            self._runner.processors[job.id] = processor
        self._inbox.put(job)
        if processor and processor.mask:
            self._report_mask(job.id, processor.mask)

    def abort(self, job_id: str) -> None:
        self._inbox.put(Abort(job_id, Cancelled("the job was aborted")))

    def close(self) -> None:
        for job_id in list(self._emitters):
            self.abort(job_id)
        self._inbox.put(None)
        self._thread.join()
        self._device.shutdown(cancel_futures=True)
        self._results.shutdown(cancel_futures=True)

    def _loop(self) -> None:
        """Completions arrive in the inbox, never with a step's output, so an idle engine gets them too."""
        while True:
            inputs = self._inbox.take_all(_TICK_S)
            decisions = self._scheduler.advance(filter(None, inputs), time.monotonic())
            self._record_gauges()  # before any ending is sent, so that its receiver finds the blocks free
            for decision in decisions:
                self._carry_out(decision)
            if None in inputs:
                return

    def _record_gauges(self) -> None:
        self._metrics.record(Metric.KV_BLOCKS_IN_USE, self._blocks.in_use)
        self._metrics.record(Metric.REQUESTS_WAITING, self._scheduler.waiting, stage="ar")

    def _carry_out(self, decision: Decision) -> None:
        match decision:
            case Step():
                self._device.submit(self._run, decision)
            case Install():
                self._copy_in_order(decision.job_id, lambda: self._pool.install(decision.blocks, decision.kv))
            case SwapOut():
                self._metrics.record(Metric.PREEMPTIONS_TOTAL)
                self._copy_in_order(decision.job_id, lambda: self._swap_out(decision), "ar: swapping KV out")
            case SwapIn():
                self._copy_in_order(decision.job_id, lambda: self._swap_in(decision), "ar: swapping KV in")
            case DropSwapped():
                self._device.submit(self._swapped.pop, decision.job_id, None)
            case Load():
                device = self._pool.kv.device
                self._transfer(decision, lambda: self._spans.load(decision.prefix, device))
            case Save():
                self._transfer(decision, lambda: self._save(decision))
            case Tokens():
                self._emitters[decision.job_id](replace(decision, kernels=self._kernels))
            case Finished():
                self._end(replace(decision, kernels=self._kernels))
            case Failed():
                self._end(decision)
            case TimedOut():
                self._metrics.record(Metric.KV_TRANSFER_FAILURES_TOTAL, direction=decision.direction)
            case Stale():
                self._metrics.record(Metric.STALE_COMPLETIONS_TOTAL)
                if not self._warned_of_stale:
                    self._warned_of_stale = True
                    _log.warning(
                        "ignored a late completion of %s; later ones are only counted", decision.what
                    )

    def _end(self, ending: Finished | Failed) -> None:
        if ended := self._ended.pop(ending.job_id, None):
            ended.set()
        self._runner.processors.pop(ending.job_id, None)
        self._emitters.pop(ending.job_id)(ending)

    def _copy_in_order(self, job_id: str, copy: Callable[[], None], name: str = "ar") -> None:
        """Run `copy` on the steps' thread and stream, after all earlier steps and before all later ones."""

        def attempt() -> None:
            if error := _attempt(copy, name):
                self._inbox.put(Abort(job_id, error))  # this arrives before any later step's result

        self._device.submit(attempt)

    def _swap_out(self, swap: SwapOut) -> None:
        self._swapped[swap.job_id] = self._pool.swap_out(swap.blocks, swap.slots)

    def _swap_in(self, swap: SwapIn) -> None:
        if swap.job_id in self._swapped:  # if not, swapping out failed and has ended the job
            self._pool.swap_in(swap.blocks, self._swapped.pop(swap.job_id))

    def _run(self, step: Step) -> None:
        """Queue a step. Another thread waits for its tokens, so that this one can queue the next step."""
        tokens = _attempt(lambda: self._runner.run(step))
        choices, missed = {}, {}
        for chunk in step.chunks:
            if chunk.draw and (processor := self._runner.processors.get(chunk.job_id)):
                if processor.latest and processor.latest.number == chunk.draw.number:
                    choices[chunk.job_id] = processor.latest
                elif processor.mask:
                    missed[chunk.job_id] = processor.mask
        self._results.submit(self._report, step.id, tokens, choices, missed)

    def _report(
        self,
        step_id: int,
        tokens: Download | RequestError,
        choices: dict[str, Choice],
        missed: dict[str, Future[bytes]],
    ) -> None:
        def read(tokens: Download) -> StepDone:
            logprobs = {job_id: choice.logprobs() for job_id, choice in choices.items()}
            return StepDone(step_id, tokens.wait().tolist(), logprobs, frozenset(missed))

        done = tokens if isinstance(tokens, RequestError) else _attempt(lambda: read(tokens))
        if isinstance(done, RequestError):
            report_if_broken(self._pool.kv.device)
            done = StepDone(step_id, done)
        self._inbox.put(done)
        for job_id, mask in missed.items():
            self._report_mask(job_id, mask)

    def _report_mask(self, job_id: str, mask: Future[bytes]) -> None:
        def report(mask: Future[bytes]) -> None:
            result = _attempt(mask.result)
            self._inbox.put(MaskDone(job_id, result if isinstance(result, RequestError) else None))

        mask.add_done_callback(report)

    def _save(self, save: Save) -> Ticket:
        # Its slots are confirmed, and a step is reported only once the device has finished it.
        with side_stream(self._pool.kv.device):
            kv = self._pool.read(save.blocks, save.slots)
            return self._spans.publish(save.key, save.prefix, kv, positions=len(save.slots))

    def _transfer(self, transfer: Load | Save, copy: Callable[[], object]) -> None:
        transfer_id, ended = transfer.transfer_id, self._ended.setdefault(transfer.job_id, threading.Event())

        def report() -> None:
            ABANDONED.set(ended)
            self._stream.adopt()
            self._inbox.put(TransferDone(transfer_id, _attempt(copy)))

        if error := _attempt(lambda: spawn_copy(f"ar-transfer-{transfer_id}", report)):
            self._inbox.put(TransferDone(transfer_id, error))


def _attempt(work: Callable[[], _Result], name: str = "ar") -> _Result | RequestError:
    try:
        return work()
    except Exception as error:
        return blame(name, error)
