"""Gives each admitted request a thread, and ends every request in one place."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial

from triton_omni.api.errors import ERRORS, Cancelled, Overloaded, RequestError, StageFailed, blame
from triton_omni.bagel import demo
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.coordinator.admission import Admission
from triton_omni.coordinator.generation import Generation, Stages
from triton_omni.coordinator.image_decoder import ImageDecoder
from triton_omni.coordinator.plan import ImageSpan, Planner, RequestPlan
from triton_omni.coordinator.progress import ProgressReporter
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.shared_cache import CacheHandle, SharedCache
from triton_omni.coordinator.source_images import SourceImages
from triton_omni.coordinator.span_keys import span_keys
from triton_omni.jobs import intake
from triton_omni.jobs.messages import Answer, Emit, Failed, Failure, Picture, RequestJob
from triton_omni.kv.store import ABANDONED
from triton_omni.runtime.metrics import Metric, Metrics, count_failure
from triton_omni.runtime.threads import spawn
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

_PHASES = ("queue", "prefill", "decode", "transfer", "denoise", "vae", "total")
_REPLY_COPIES, _REGION_GROWTH_BYTES = 3, 2 << 20


class Coordinator:
    def __init__(
        self, checkpoint: Checkpoint, stages: Stages, settings: Settings, store_bytes: int, metrics: Metrics
    ) -> None:
        self._config, self._stages = checkpoint.config, stages
        self._settings, self._metrics = settings, metrics
        context = self._config.transformer.context
        pool = settings.pool_tokens(context)
        self._planner = Planner(
            self._config,
            Tokenizer(checkpoint),
            longest_branch=min(context, pool),
            longest_branch_reason="kv_cache_tokens" if pool < context else "the model's context length",
            size_advice=f". {demo.NOTICE}" if checkpoint.folder == demo.CHECKPOINT else "",
            adapters={name: adapter.digest for name, adapter in checkpoint.adapters.items()},
        )
        self._fingerprint = {**checkpoint.identity(settings), "engine": settings.ar_engine}
        self._lock = threading.Lock()  # over the next three
        self._admission = Admission(settings.max_requests, settings.max_image_requests, store_bytes)
        self._contexts: dict[str, RequestContext] = {}
        self._threads: list[threading.Thread] = []
        self._cache = SharedCache(stages.store, settings.span_cache_bytes, store_bytes, metrics, stages.agree)
        self.decoder = ImageDecoder(self._config, settings, remembers=self._cache.is_on)
        self._admission_changed([])
        # An alert cannot see the first increase of a counter that did not exist before.
        for modality, outcome in itertools.product(("image", "text"), ("success", *ERRORS)):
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
        modality = "text" if job.payload.inputs.get("modality") == "text" else "image"
        try:
            checked = intake.check(job.payload.inputs, job.payload.files, self._settings)
            self._planner.lora(checked.request)  # a wrong name is no reason to wait, or to try again
            timeout_ms = checked.request.timeout_ms or self._settings.timeout_ms
            context = RequestContext(job, emit, timeout_ms, self._stages.store)
            with self._lock:
                self._admission.admit(job.id, modality == "image", context.call, time.monotonic())
                try:
                    thread = spawn(f"request-{job.id}", self._serve, context, checked, emit)
                except RuntimeError as error:
                    self._admission.leave(job.id, answered=False)
                    raise Overloaded(f"coordinator: the host has no thread to spare ({error})") from None
                self._contexts[job.id] = context
                self._admission_changed([])
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        except RequestError as error:
            self._end(job.id, job.request_id, modality, error, emit)

    def abort(self, job_id: str) -> None:
        with self._lock:
            if context := self._contexts.get(job_id):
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
        self.decoder.close()

    def _serve(self, context: RequestContext, checked: intake.CheckedRequest, emit: Emit) -> None:
        outcome: Answer | RequestError
        ABANDONED.set(context.interrupted)  # for this thread's own copies, of pixels
        try:
            with (
                ExitStack() as cache_handles
            ):  # last, as the cache fills the room that the request's entries took
                try:
                    outcome = self._generate(context, checked, cache_handles)
                finally:
                    context.close()
        except Exception as error:
            outcome = (
                error if isinstance(error, RequestError) else blame("coordinator", error, context.request_id)
            )
        # Before the ending, so that a client who has its answer finds the place free.
        with self._lock:
            del self._contexts[context.id]
            self._admission_changed(self._admission.leave(context.id, answered=isinstance(outcome, Answer)))
        self._end(context.id, context.request_id, checked.request.modality, outcome, emit)

    def _generate(
        self, context: RequestContext, checked: intake.CheckedRequest, cache_handles: ExitStack
    ) -> Answer:
        request = checked.request.model_copy(update={"timeout_ms": context.timeout_ms})
        files = [item for item in checked.context if isinstance(item, intake.ImageFile)]
        if files:  # what is wrong with the rest is refused before any file is read
            self._planner.plan(request, [item for item in checked.context if isinstance(item, str)])
        sources = SourceImages(files, request.cache_scope, self.decoder, context)
        sizes = iter(sources.upright_sizes())
        upright = [item if isinstance(item, str) else next(sizes) for item in checked.context]
        plan = self._planner.plan(request, upright)
        keys = span_keys(
            plan, sources.digests, seed_was_given=request.seed is not None and not context.call.seed_is_random
        )

        asked, lease = time.monotonic(), self._store_bytes_for(plan)
        self._enqueue(context, plan, lease)
        context.wait(lambda: context.leased, "queue for the KV store")
        context.seconds["queue"] += time.monotonic() - asked

        cache = cache_handles.enter_context(self._cache.acquire(context, lease, keys))
        progress = ProgressReporter(context, partial(self._note_step, context.id))
        try:
            return self._run(context, plan, sources, cache, progress)
        except StageFailed as error:
            context.check()  # an abandoned copy fails as if the store had
            if not cache.withdraw_after(error):
                raise
        context.close()  # stops the first run's jobs and frees its keys
        progress.start_again()
        return self._run(context, plan, sources, cache, progress)

    def _enqueue(self, context: RequestContext, plan: RequestPlan, lease: int) -> None:
        priority, replicas = plan.request.priority, self._stages.dit_replicas()
        with self._lock:
            now, admission = time.monotonic(), self._admission
            if plan.drawing:
                work = plan.drawing.work
                admission.queue_picture(context.id, work, priority, context.deadline, now, replicas)
            granted = admission.reserve(context.id, lease, priority, now)
            context.position = admission.positions(replicas).get(context.id, 0)
            context.report("queued", position=context.position)
            self._admission_changed(granted)

    def _note_step(self, job_id: str, step: int) -> None:
        with self._lock:
            self._admission.pictures.advance(job_id, step)
            self._report_positions()

    def _run(
        self,
        context: RequestContext,
        plan: RequestPlan,
        sources: SourceImages,
        cache: CacheHandle,
        progress: ProgressReporter,
    ) -> Answer:
        generation = Generation(plan, sources, self._planner, self._stages, context, cache, progress)
        generation.run()
        if plan.drawing:
            costs, denoising_s = self._admission.pictures.costs, context.seconds["denoise"]
            with self._lock:
                costs.record(plan.drawing.work, denoising_s, context.dit_s - denoising_s)
        return self._answer(context, plan, generation, cache.hits.keys())

    def _store_bytes_for(self, plan: RequestPlan) -> int:
        tokens = sum(span.tokens for span in plan.spans)
        kv = self._config.transformer.kv_bytes(tokens, self._settings.value_bytes)
        sources = sum(3 * math.prod(span.size) for span in plan.spans if isinstance(span, ImageSpan))
        picture = 3 * math.prod(plan.drawing.size) + 4 * plan.drawing.noise.count if plan.drawing else 0
        return kv + sources + picture

    def _answer(
        self, context: RequestContext, plan: RequestPlan, generation: Generation, cached: Collection[int]
    ) -> Answer:
        picture, latent = None, b""
        if plan.drawing and generation.picture:
            # Inside the ensemble, Triton would report a lack of room without our code.
            self._stages.store.require_room(_REPLY_COPIES * generation.picture.size + _REGION_GROWTH_BYTES)
            data, pixel_bytes = self._stages.store.get(generation.picture), 3 * math.prod(plan.drawing.size)
            picture = Picture(plan.drawing.size, data[:pixel_bytes].tobytes(), plan.request.output_format)
            if plan.request.return_latent:
                latent = data[pixel_bytes:].tobytes()
        context.seconds["total"] = time.monotonic() - context.started
        effective = plan.request.model_dump(mode="json", exclude={"messages"}, exclude_none=True)
        info = {
            "request_id": context.request_id,
            "seed": plan.seed,
            "request": {name: value for name, value in effective.items() if value != []},
            "fingerprint": {**self._fingerprint, "kernels": _name_kernels(context.kernels)},
            "finish_reason": generation.finish_reason,
            "usage": {
                "prompt_tokens": plan.prompt_tokens,
                "completion_tokens": len(generation.detokenizer.ids),
            },
            "cached_tokens": sum(plan.spans[span].tokens for span in plan.branches["gen"] if span in cached),
            "timings_ms": {phase: round(1000 * context.seconds[phase], 2) for phase in _PHASES},
            "branches": generation.branch_sizes,
            "spans": plan.outline(generation.branch_sizes["gen"]["tokens"] - plan.prompt_tokens, cached),
            "latent_shape": [len(latent) // (4 * self._config.latent_size), self._config.latent_size],
        }
        if plan.drawing and (name := plan.request.lora):
            digest = self._planner.adapters[name]
            info["lora"] = {"name": name, "digest": digest, "scale": plan.request.lora_scale}
        return Answer(context.id, info, generation.detokenizer.text, picture, latent)

    def _end(
        self, job_id: str, request_id: str, modality: str, outcome: Answer | RequestError, emit: Emit
    ) -> None:
        if isinstance(outcome, RequestError):
            count_failure(self._metrics, request_id, modality, outcome)
            emit(Failed.of(job_id, outcome))
            return
        self._metrics.record(Metric.REQUESTS_TOTAL, modality=modality, outcome="success")
        for phase, milliseconds in outcome.info["timings_ms"].items():
            if milliseconds:
                self._metrics.record(Metric.STAGE_LATENCY_SECONDS, milliseconds / 1000, stage=phase)
        _log.info("request %s: %s in %.0f ms", request_id, modality, outcome.info["timings_ms"]["total"])
        emit(outcome)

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
                context.position = position
                context.report("queued", position=position)


def _name_kernels(by_stage: Mapping[str, str]) -> str:
    """TensorRT-LLM uses none of ours."""
    if len(set(by_stage.values())) > 1:
        return "; ".join(f"{stage}: {kernels}" for stage, kernels in sorted(by_stage.items()))
    return next(iter(by_stage.values()), "none")
