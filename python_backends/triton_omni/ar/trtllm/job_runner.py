"""Runs one job on TensorRT-LLM: it loads the prefix, streams tokens, awaits the receipt and publishes."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from llguidance import LLTokenizer
from torch import Tensor

from triton_omni.api.errors import StageFailed
from triton_omni.ar.contract import TRANSFER_TIMEOUT_S, PhaseTimer
from triton_omni.ar.processor import LogitsProcessor
from triton_omni.ar.trtllm.handoff import Handoff
from triton_omni.ar.trtllm.kv_pool import Uploader
from triton_omni.jobs.messages import Emit, Finished, TextJob, Tokens
from triton_omni.kv.store import ABANDONED, Direction
from triton_omni.kv.tensors import SpanStore
from triton_omni.runtime.metrics import Metric, Metrics
from triton_omni.runtime.threads import in_thread

if TYPE_CHECKING:
    from triton_omni.ar.trtllm.client import TrtllmClient

_Result = TypeVar("_Result")
_Stream = AsyncGenerator[list[int] | None, None]


@dataclass(frozen=True)
class EngineParts:
    client: "TrtllmClient"
    vocabulary: LLTokenizer
    spans: SpanStore
    uploader: Uploader
    metrics: Metrics
    transfer_timeout_s: float = TRANSFER_TIMEOUT_S
    silence_timeout_s: float = 120


class ExecutorHung(Exception):
    """The library's executor has died, and the library does not start another."""


class JobRunner:
    def __init__(self, job: TextJob, emit: Emit, parts: EngineParts) -> None:
        self.job, self.emit, self._parts = job, emit, parts
        self.admitted, self._settled = asyncio.Event(), asyncio.Event()
        self._timer = PhaseTimer(time.monotonic())

    async def complete(self) -> Finished:
        job, spans, loop = self.job, self._parts.spans, asyncio.get_running_loop()
        processor = LogitsProcessor.of(job.decoding, self._parts.vocabulary)
        if processor and processor.mask:  # building the matcher must not hold up a step
            await asyncio.wrap_future(processor.mask)
        await self.admitted.wait()

        def notify() -> None:
            with suppress(RuntimeError):  # the engine has closed
                loop.call_soon_threadsafe(self._settled.set)

        prefix = await self._copy("load", self._load_prefix) if job.prefix else []
        handoff = Handoff(job, processor, prefix, notify)
        del prefix  # the hand-off frees it once it is in the pool
        self._clock("prefill")
        ticket = None
        async with aclosing(self._parts.client.generate(handoff)) as stream:
            decoded = await self._decode(stream, handoff)
            if key := job.publish_key:
                self._clock("transfer")
                # The last response may come before the library offers the KV, or after it.
                await _within(self._parts.transfer_timeout_s, self._settled.wait())
                try:
                    kv = handoff.confirmed_kv(decoded)
                except Exception:
                    self._count_failure("save")
                    raise
                ticket = await self._copy(
                    "save", lambda: spans.publish(key, job.prefix, kv, positions=kv.shape[3])
                )
        self._clock("ended")
        return Finished(job.id, dict(self._timer.seconds), ticket)

    def _load_prefix(self) -> list[Tensor]:
        return [self._parts.uploader.ahead(span) for span in self._parts.spans.load(self.job.prefix)]

    async def _decode(self, stream: _Stream, handoff: Handoff) -> list[int]:
        decoded: list[int] = []
        client, limit_s = self._parts.client, self._parts.silence_timeout_s
        while True:
            step = await _within(limit_s / 60, anext(stream), again=lambda: client.silent_s < limit_s)
            if step is None:
                raise ExecutorHung(f"TensorRT-LLM sent nothing for {limit_s:g} s")
            if (tokens := step.result()) is None:
                break
            handoff.verify(tokens)
            if self.job.decoding:
                self._clock("decode")
                for at in range(len(decoded), len(tokens)):
                    seconds, logprobs = dict(self._timer.seconds), tuple(handoff.logprobs[at : at + 1])
                    self.emit(Tokens(self.job.id, (tokens[at],), seconds=seconds, logprobs=logprobs))
            decoded = tokens
        if not handoff.sampler.has_ended:
            wanted = handoff.sampler.params.max_tokens
            raise StageFailed(f"TensorRT-LLM stopped after {len(decoded)} of {wanted} tokens")
        return decoded

    async def _copy(self, direction: Direction, copy: Callable[[], _Result]) -> _Result:
        """Run `copy` on its own thread, so that a stuck one delays no other. It never touches the pool."""
        self._clock("transfer")
        ABANDONED.set(abandoned := threading.Event())  # in this job's task, whose context the thread copies
        outcome = in_thread(f"ar-transfer-{self.job.id}", copy)
        try:
            done = await _within(self._parts.transfer_timeout_s, asyncio.wrap_future(outcome))
        finally:
            abandoned.set()
        if done is None:
            self._count_failure(direction)
            raise StageFailed(f"a KV {direction} took over {self._parts.transfer_timeout_s:g} s")
        return done.result()

    def _count_failure(self, direction: Direction) -> None:
        self._parts.metrics.record(Metric.KV_TRANSFER_FAILURES_TOTAL, direction=direction)

    def _clock(self, activity: str) -> None:
        self._timer.begin(activity, time.monotonic())


async def _within(
    seconds: float, work: Awaitable[_Result], again: Callable[[], bool] = lambda: False
) -> "asyncio.Future[_Result] | None":
    """Return the finished work, or None after `seconds`. The wait repeats for as long as `again()` holds.

    `asyncio.wait_for` can swallow a cancellation before Python 3.12.
    """
    future = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([future], timeout=seconds))[0]:
            if not again():
                return None
        return future
    finally:
        if future.cancel():
            await asyncio.wait([future])  # a generator cannot be closed while a step of it runs
