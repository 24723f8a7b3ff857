"""Gives each admitted request a thread, and ends every request in one place."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack

from triton_omni import __version__, demo, intake
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.tokenizer import Tokenizer
from triton_omni.coordinator.admission import Admission
from triton_omni.coordinator.errand import Errand
from triton_omni.coordinator.generation import Generation, Stages
from triton_omni.coordinator.narrator import Narrator
from triton_omni.coordinator.reuse import Loan, SharedCache
from triton_omni.coordinator.source_images import Decoder, SourceImages
from triton_omni.coordinator.span_keys import span_keys
from triton_omni.errors import Cancelled, RequestError, StageFailed, blame, parse_error
from triton_omni.jobs import Answer, Emit, Failed, Picture, RequestJob
from triton_omni.metrics import Metric, Metrics
from triton_omni.plan import ImageSpan, Plan, Planner
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

_PHASES = ("queue", "prefill", "decode", "transfer", "denoise", "vae", "total")
_OUTCOMES = ("success", *(kind.code for kind in RequestError.__subclasses__()))
_REPLY_COPIES, _REGION_GROWTH_BYTES = 3, 2 << 20


class Coordinator:
    def __init__(
        self, checkpoint: Checkpoint, stages: Stages, settings: Settings, store_bytes: int, metrics: Metrics
    ) -> None:
        self._config, self._stages, self._settings, self._metrics = (
            checkpoint.config,
            stages,
            settings,
            metrics,
        )
        context = self._config.transformer.context
        pool = settings.pool_tokens(context)
        self._planner = Planner(
            self._config,
            Tokenizer(checkpoint),
            longest_branch=min(context, pool),
            longest_branch_reason="kv_cache_tokens" if pool < context else "the model's context length",
            size_advice=f". {demo.NOTICE}" if checkpoint.folder == demo.CHECKPOINT else "",
        )
        self._fingerprint = {
            "version": __version__,
            "weights": checkpoint.fingerprint,
            "dtype": settings.precision,
            "engine": settings.ar_engine,
        }
        self._lock = threading.Lock()  # over the next three
        self._admission = Admission(settings.max_requests, settings.max_image_requests, store_bytes)
        self._errands: dict[str, Errand] = {}
        self._threads: list[threading.Thread] = []
        self._cache = SharedCache(stages.store, settings.span_cache_bytes, store_bytes, metrics)
        self._decoder = Decoder(self._config, remembers=self._cache.is_on)
        self._admission_changed([])
        # An alert cannot see the first increase of a counter that did not exist before.
        for modality, outcome in itertools.product(("image", "text"), _OUTCOMES):
            metrics.record(Metric.REQUESTS_TOTAL, 0, modality=modality, outcome=outcome)

    @property
    def busy(self) -> bool:
        """Whether any admitted request has yet to emit its ending."""
        with self._lock:
            return any(thread.is_alive() for thread in self._threads)

    @property
    def refusal(self) -> str | None:
        return self._admission.refusal

    def submit(self, job: RequestJob, emit: Emit) -> None:
        modality = "text" if job.order.inputs.get("modality") == "text" else "image"
        try:
            checked = intake.check(job.order.inputs, job.order.files, self._settings)
            timeout_ms = checked.request.timeout_ms or self._settings.timeout_ms
            errand = Errand(job, emit, timeout_ms, self._stages.store)
            with self._lock:
                self._admission.admit(job.id, draws=modality == "image")
                self._errands[job.id] = errand
                self._admission_changed([])
                thread = threading.Thread(target=self._serve, args=(errand, checked, emit), daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        except RequestError as error:
            self._end(job.id, job.request_id, modality, error, emit)

    def abort(self, job_id: str) -> None:
        with self._lock:
            if errand := self._errands.get(job_id):
                errand.interrupt(Cancelled("the request was cancelled"))

    def refuse_new(self, error_text: str) -> None:
        with self._lock:
            self._admission.refusal = error_text

    def fail_admitted(self, error_text: str) -> None:
        with self._lock:
            for errand in self._errands.values():
                errand.interrupt(parse_error(error_text))

    def close(self) -> None:
        closed = str(StageFailed("coordinator: it has been closed"))
        self.refuse_new(closed)
        self.fail_admitted(closed)
        for thread in self._threads:
            thread.join()
        self._cache.close()

    def _serve(self, errand: Errand, checked: intake.Checked, emit: Emit) -> None:
        outcome: Answer | RequestError
        try:
            with ExitStack() as loans:  # last, as the cache fills the room that the errand's slots took
                try:
                    outcome = self._generate(errand, checked, loans)
                finally:
                    errand.close()
        except Exception as error:
            if not isinstance(error, RequestError):
                _log.exception("request %s failed in the coordinator", errand.request_id)
            outcome = error if isinstance(error, RequestError) else blame("coordinator", error)
        # Before the ending, so that a client who has its answer finds the place free.
        with self._lock:
            del self._errands[errand.id]
            self._admission_changed(self._admission.leave(errand.id))
        self._end(errand.id, errand.request_id, checked.request.modality, outcome, emit)

    def _generate(self, errand: Errand, checked: intake.Checked, loans: ExitStack) -> Answer:
        request = checked.request.model_copy(update={"timeout_ms": errand.timeout_ms})
        # Planned from the headers first, so that a request that is too long is refused before any decoding.
        stored = [item if isinstance(item, str) else item.stored_size for item in checked.context]
        plan = self._planner.plan(request, stored)
        files = [item for item in checked.context if isinstance(item, intake.ImageFile)]
        sources = SourceImages(files, request.cache_salt, self._decoder, errand)
        sizes = iter(sources.upright_sizes())
        upright = [item if isinstance(item, str) else next(sizes) for item in stored]
        if upright != stored:
            plan = self._planner.plan(request, upright)
        keys = span_keys(plan, sources.digests, seed_was_given=request.seed is not None)

        asked, lease = time.monotonic(), self._store_bytes_for(plan)
        with self._lock:
            self._admission_changed(self._admission.reserve(errand.id, lease))
        errand.report("queued")
        errand.wait(lambda: errand.leased, "queue for the KV store")
        errand.seconds["queue"] += time.monotonic() - asked

        loan = loans.enter_context(self._cache.lend(errand, lease, keys, plan.parents))
        narrator = Narrator(errand)
        try:
            return self._run(errand, plan, sources, loan, narrator)
        except StageFailed as error:
            if not loan.withdraw_after(error):
                raise
        errand.close()  # stops the first run's jobs and frees its slots
        narrator.start_again()
        return self._run(errand, plan, sources, loan, narrator)

    def _run(
        self, errand: Errand, plan: Plan, sources: SourceImages, loan: Loan, narrator: Narrator
    ) -> Answer:
        generation = Generation(plan, sources, self._planner, self._stages, errand, loan, narrator)
        generation.run()
        return self._answer(errand, plan, generation, loan.hits.keys())

    def _store_bytes_for(self, plan: Plan) -> int:
        item_bytes = 4 if self._settings.dtype == "float32" else 2
        kv = (
            math.prod(self._config.transformer.kv_shape(sum(span.tokens for span in plan.spans))) * item_bytes
        )
        sources = sum(3 * math.prod(span.size) for span in plan.spans if isinstance(span, ImageSpan))
        picture = 3 * math.prod(plan.drawing.size) + 4 * plan.drawing.noise.count if plan.drawing else 0
        return kv + sources + picture

    def _answer(self, errand: Errand, plan: Plan, generation: Generation, cached: Collection[int]) -> Answer:
        picture, latent = None, b""
        if plan.drawing and generation.picture:
            # Inside the ensemble, Triton would report a lack of room without our code.
            self._stages.store.require_room(_REPLY_COPIES * generation.picture.size + _REGION_GROWTH_BYTES)
            data, pixel_bytes = self._stages.store.get(generation.picture), 3 * math.prod(plan.drawing.size)
            picture = Picture(plan.drawing.size, data[:pixel_bytes].tobytes(), plan.request.output_format)
            if plan.request.return_latent:
                latent = data[pixel_bytes:].tobytes()
        errand.seconds["total"] = time.monotonic() - errand.started
        effective = plan.request.model_dump(mode="json", exclude={"messages"}, exclude_none=True)
        info = {
            "request_id": errand.request_id,
            "seed": plan.seed,
            "request": {name: value for name, value in effective.items() if value != []},
            "fingerprint": {**self._fingerprint, "kernels": _name_kernels(errand.kernels)},
            "finish_reason": generation.finish_reason,
            "usage": {
                "prompt_tokens": plan.prompt_tokens,
                "completion_tokens": len(generation.transcript.ids),
            },
            "cached_tokens": sum(plan.spans[span].tokens for span in plan.branches["gen"] if span in cached),
            "timings_ms": {phase: round(1000 * errand.seconds[phase], 2) for phase in _PHASES},
            "branches": generation.branch_sizes,
            "spans": plan.outline(generation.branch_sizes["gen"]["tokens"] - plan.prompt_tokens, cached),
            "latent_shape": [len(latent) // (4 * self._config.latent_size), self._config.latent_size],
        }
        return Answer(errand.id, info, generation.transcript.text, picture, latent)

    def _end(
        self, job_id: str, request_id: str, modality: str, outcome: Answer | RequestError, emit: Emit
    ) -> None:
        if isinstance(outcome, RequestError):
            self._metrics.record(Metric.REQUESTS_TOTAL, modality=modality, outcome=outcome.code)
            _log.info("request %s: %s", request_id, outcome)
            emit(Failed(job_id, str(outcome)))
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
            self._errands[job_id].grant_lease()


def _name_kernels(by_stage: Mapping[str, str]) -> str:
    """TensorRT-LLM uses none of ours."""
    if len(set(by_stage.values())) > 1:
        return "; ".join(f"{stage}: {kernels}" for stage, kernels in sorted(by_stage.items()))
    return next(iter(by_stage.values()), "none")
