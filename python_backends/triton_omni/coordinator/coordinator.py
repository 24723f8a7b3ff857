"""Admits requests, gives each a thread, and ends every one in one place.

A request has one sample for each of its seeds, and most have just one. Its samples share its files and its
deadline, and one failure ends them all. Each has its own thread and its own lease.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, as_completed, wait
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import get_args

from msgspec.structs import astuple

from triton_omni.api.errors import ERRORS, Cancelled, Overloaded, Reason, RequestError, StageFailed, blame
from triton_omni.api.request import Modality, modality_label
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.grammar import Grammars
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.coordinator.adapters import AdapterRegistry
from triton_omni.coordinator.admission import Admission
from triton_omni.coordinator.generation import Generation, Stages
from triton_omni.coordinator.image_decoder import ImageDecoder
from triton_omni.coordinator.info import describe
from triton_omni.coordinator.lease import Leases
from triton_omni.coordinator.plan import Drawing, RequestPlan
from triton_omni.coordinator.planner import Planner
from triton_omni.coordinator.preparation import Prepared, Preparer
from triton_omni.coordinator.progress import PartProgress
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.shared_cache import CacheHandle, SharedCache
from triton_omni.coordinator.span_keys import span_keys
from triton_omni.coordinator.span_tree import SpanTree
from triton_omni.jobs import intake
from triton_omni.jobs.messages import Answer, Emit, Failed, Failure, RequestJob, Sample, Upload
from triton_omni.kv.outbox import Outbox, discard
from triton_omni.kv.store import ABANDONED
from triton_omni.runtime.metrics import Metric, Metrics, count_failure
from triton_omni.runtime.threads import in_thread, spawn
from triton_omni.settings import Settings
from triton_omni.settings.planned import PlannedSettings

_log = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self,
        checkpoint: Checkpoint,
        stages: Stages,
        settings: Settings,
        store_bytes: int,
        metrics: Metrics,
        folder: Path,
    ) -> None:
        """`folder` holds the outbox, and the uploaded adapters unless the launcher has a folder for them."""
        self._config, self._stages = checkpoint.config, stages
        self._settings, self._metrics = settings, metrics
        context = self._config.transformer.context
        pool = settings.pool_tokens(context)
        self._planner = Planner(
            self._config,
            Tokenizer(checkpoint),
            longest_branch=min(context, pool),
            longest_branch_reason="kv_cache_tokens" if pool < context else "the model's context length",
        )
        token_bytes = self._config.transformer.kv_bytes(1, settings.value_bytes)
        self._leases = Leases(self._planner, token_bytes, store_bytes)
        self._fingerprint = {**checkpoint.identity(settings), "engine": settings.ar_engine}
        self._lock = threading.RLock()  # guards the next three
        self._admission = Admission(settings.max_requests, settings.max_image_requests, store_bytes)
        self._contexts: dict[str, RequestContext] = {}  # of the admitted samples
        self._threads: list[threading.Thread] = []
        self._cache = SharedCache(stages.store, settings.span_cache_bytes, store_bytes, metrics, stages.agree)
        self.decoder = ImageDecoder(self._config, settings, remembers=self._cache.is_on)
        self._preparer = Preparer(
            self._planner, self._leases, self.decoder, Grammars(self._planner.tokenizer)
        )
        self._outbox = Outbox(folder)
        self.adapters = AdapterRegistry(
            {name: adapter.digest for name, adapter in checkpoint.adapters.items()},
            Path(PlannedSettings.of(settings).uploads_folder or folder),
            settings.max_adapter_bytes,
            stages.store,
            self._cache.drop_adapter,
        )
        self._admission_changed([])
        # An alert cannot see the first increase of a counter that did not exist before.
        for modality, outcome in itertools.product(get_args(Modality), ("success", *ERRORS)):
            metrics.record(Metric.REQUESTS_TOTAL, 0, modality=modality, outcome=outcome)

    @property
    def busy(self) -> bool:
        """Whether any admitted request has yet to emit its ending."""
        with self._lock:
            return any(thread.is_alive() for thread in self._threads)

    @property
    def refusal(self) -> Failure | None:
        return self._admission.refusal

    def submit(self, job: RequestJob, emit: Emit) -> None:
        modality, samples = modality_label(job.payload.inputs.get("modality")), list[RequestContext]()
        try:
            checked = intake.check(job.payload.inputs, job.payload.parts, self._settings)
            intake.check_samples(job.payload.call.samples, checked.request, self._settings)
            timeout_ms = checked.request.timeout_ms or self._settings.timeout_ms
            samples = [
                RequestContext(job, emit, timeout_ms, self._stages.store, sample)
                for sample in range(job.payload.call.samples)
            ]
            # This comes before admission, as a wrong name is no reason to try again.
            adapter = self.adapters.hold(checked.request, [context.id for context in samples])
            for context in samples:
                context.adapter = adapter
            with self._lock:
                self._admission.admit([context.id for context in samples], checked.request.draws)
                self._contexts.update({context.id: context for context in samples})
                self._admission_changed([])
                try:
                    thread = spawn(f"request-{job.id}", self._serve, job, checked, samples, emit)
                except RuntimeError as error:
                    self._leave(samples)
                    raise _no_thread(error) from None
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        except RequestError as error:
            self._release_adapter(samples)
            count_failure(self._metrics, job.request_id, modality, error)
            emit(Failed.of(job.id, error))

    def abort(self, job_id: str) -> None:
        with self._lock:
            for context in self._contexts.values():
                if context.group == job_id:
                    context.interrupt(Cancelled("the request was cancelled"))

    def refuse_new(self, failure: Failure) -> None:
        with self._lock:
            self._admission.refusal = failure

    def fail_admitted(self, failure: Failure) -> None:
        with self._lock:
            for context in self._contexts.values():
                context.interrupt(failure.error)

    def close(self) -> None:
        closed = Failure.of(StageFailed("coordinator: it has been closed"))
        self.refuse_new(closed)
        self.fail_admitted(closed)
        for thread in self._threads:
            thread.join()
        self._cache.close()
        self.adapters.close()
        self._outbox.close()
        self.decoder.close()

    # The request's thread

    def _serve(
        self, job: RequestJob, checked: intake.CheckedRequest, samples: list[RequestContext], emit: Emit
    ) -> None:
        running: dict[Future[Sample], RequestContext] = {}
        modality = checked.request.modality
        try:
            prepared = self._preparer.prepare(checked, samples[0], len(samples))
            for context, plan in zip(samples, prepared.plans, strict=True):
                context.seconds["read"] = time.monotonic() - context.started
                generate = partial(self._generate, context, plan, prepared, checked.request.seed is not None)
                try:
                    running[in_thread(f"request-{context.id}", generate)] = context
                except RuntimeError as error:
                    raise _no_thread(error) from None
            self._enqueue(samples, prepared.plans)  # the threads wait for the leases that this asks for
            for done in as_completed(running):
                context, sample = running.pop(done), done.result()
                self._leave([context])  # first, so that a client who has its answer finds the place free
                self._count_success(context, modality, sample)
                emit(sample if running else Answer(*astuple(sample)))
        except Exception as error:
            self.abort(job.id)
            for done in wait(running).done:
                if not done.exception() and (unsent := done.result().trajectory):
                    discard(self._outbox.folder, unsent)
            failure = (
                error if isinstance(error, RequestError) else blame("coordinator", error, job.request_id)
            )
            for context in self._leave(samples):
                count_failure(self._metrics, context.request_id, modality, failure)
            emit(Failed.of(job.id, failure))

    def _enqueue(self, samples: list[RequestContext], plans: list[RequestPlan]) -> None:
        """After this nothing is refused, so the first `queued` event speaks for all samples."""
        plan, lease, replicas = plans[0], self._leases.bytes_for(plans[0]), self._stages.dit_replicas()
        names, priority = [context.id for context in samples], plan.request.priority
        admission = self._admission
        with self._lock:
            if plan.drawing and not plan.request.interleaves:
                deadline, now = samples[0].deadline, time.monotonic()
                admission.queue_pictures(names, plan.drawing.work, priority, deadline, now, replicas)
            granted = [each for name in names for each in admission.reserve(name, lease, priority)]
            positions = admission.positions(replicas)
            for context in samples:
                context.report_position(positions.get(context.id, 0))
            self._admission_changed(granted)

    def _leave(self, samples: list[RequestContext]) -> list[RequestContext]:
        """Free the places and leases of those that are still admitted, and return them."""
        with self._lock:
            leaving = [context for context in samples if self._contexts.pop(context.id, None)]
            granted = [name for context in leaving for name in self._admission.leave(context.id)]
            self._admission_changed([name for name in granted if name in self._contexts])
        self._release_adapter(leaving)
        return leaving

    def _release_adapter(self, samples: list[RequestContext]) -> None:
        for context in samples:
            if context.adapter:
                self.adapters.release(context.id, context.adapter)

    def _count_success(self, context: RequestContext, modality: str, sample: Sample) -> None:
        timings_ms = sample.info["timings_ms"]
        self._metrics.record(Metric.REQUESTS_TOTAL, modality=modality, outcome="success")
        for phase, milliseconds in timings_ms.items():
            if milliseconds:
                self._metrics.record(Metric.STAGE_LATENCY_SECONDS, milliseconds / 1000, stage=phase)
        _log.info("request %s: %s in %.0f ms", context.request_id, modality, timings_ms["total"])

    # A sample's thread

    def _generate(
        self, context: RequestContext, plan: RequestPlan, prepared: Prepared, seed_was_given: bool
    ) -> Sample:
        ABANDONED.set(context.interrupted)  # for this thread's own copies, of pixels
        with context.timing("queue"):
            context.wait(lambda: context.leased, "queue for the KV store")

        keys = span_keys(SpanTree(plan.branches), plan.request, prepared.sources.digests, seed_was_given)
        progress = cache(partial(PartProgress, context, partial(self._note_step, context.id)))
        # The sample's own keys are released first, as the cache may then fill the room that they took.
        with self._cache.acquire(context, self._leases.bytes_for(plan), keys) as handle, closing(context):
            may_publish_again = True
            while True:  # the cache and the adapter can each cause one more run
                upload = None
                try:
                    if plan.drawing and plan.lora:
                        upload = self.adapters.publish(plan.request.lora, context.adapter)
                    return self._run(context, plan, prepared, handle, progress, upload)
                except StageFailed as error:
                    context.check()  # an abandoned copy fails as if the store had
                    if upload and error.reason is Reason.ADAPTER_LOST and may_publish_again:
                        self.adapters.withdraw(context.adapter, upload.blob)
                        handle.withdraw()
                        may_publish_again = False
                    elif not handle.withdraw_after(error):
                        raise
                context.close()  # stops that run's jobs and frees its keys

    def _run(
        self,
        context: RequestContext,
        plan: RequestPlan,
        prepared: Prepared,
        handle: CacheHandle,
        progress: Callable[[int], PartProgress],
        upload: Upload | None,
    ) -> Sample:
        queue = partial(self._queue_picture, context, plan.request.priority)
        generation = Generation(
            plan,
            prepared.sources,
            prepared.canvas,
            self._planner,
            self._stages,
            context,
            handle,
            progress,
            queue,
            upload,
        )
        parts = generation.run()
        with self._lock:
            for each in generation.rounds:
                if each.work:
                    denoising_s = each.seconds["denoise"]
                    self._admission.pictures.costs.record(
                        each.work, denoising_s, each.seconds["dit"] - denoising_s
                    )
        context.seconds["total"] = time.monotonic() - context.started
        info = describe(
            plan, self._planner, generation, parts, context, handle.hits, self._fingerprint, prepared.dropped
        )
        trajectory = None if generation.trajectory is None else self._outbox.put(generation.trajectory)
        return Sample(context.group, info, parts, trajectory)

    def _queue_picture(self, context: RequestContext, priority: int, drawing: Drawing | None) -> None:
        """An interleaved answer is in the queue of pictures only while it has one to draw."""
        with self._lock:
            self._admission.pictures.remove(context.id)
            if drawing:
                self._admission.pictures.add(context.id, drawing.work, priority, context.deadline)
                context.queued_part = drawing.part
                context.report_position(self._admission.positions(self._stages.dit_replicas())[context.id])
            self._report_positions()

    def _note_step(self, name: str, step: int) -> None:
        with self._lock:
            self._admission.pictures.advance(name, step)
            self._report_positions()

    # Any thread, under the lock

    def _admission_changed(self, granted: list[str]) -> None:
        self._metrics.record(Metric.REQUESTS_IN_FLIGHT, self._admission.in_flight)
        self._metrics.record(Metric.REQUESTS_WAITING, self._admission.waiting, stage="store")
        self._metrics.record(Metric.KV_LEASED_BYTES, self._admission.leased_bytes)
        for job_id in granted:
            self._contexts[job_id].grant_lease()
        self._report_positions()

    def _report_positions(self) -> None:
        for job_id, position in self._admission.positions(self._stages.dit_replicas()).items():
            if (context := self._contexts.get(job_id)) and context.position not in (None, position):
                context.report_position(position)


def _no_thread(error: RuntimeError) -> Overloaded:
    return Overloaded(f"coordinator: the host has no thread to spare ({error})")
