"""Adds a request and its stages' jobs to Triton's OpenTelemetry trace.

Triton cannot see them: one long poll carries every request's events. So the coordinator, which sees each job
begin and end, exports spans of its own under the context that Triton gave the request.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Span, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from triton_omni.api.errors import Cancelled
from triton_omni.api.version import __version__
from triton_omni.jobs.messages import (
    DenoiseJob,
    Emit,
    Ending,
    Event,
    Failed,
    Finished,
    ImageSpanJob,
    RequestJob,
    Sample,
    TextJob,
    Tokens,
    Worker,
)
from triton_omni.jobs.ticket import slot_count

_EXPORT_TIMEOUT_S = 2  # the last export holds up unloading


class Tracing:
    def __init__(self, options: list[tuple[str, str]]) -> None:
        """`options` are those of Triton's `--trace-config opentelemetry,NAME=VALUE`."""
        resource = {SERVICE_NAME: "triton-inference-server"}
        resource.update(value.partition("=")[::2] for name, value in options if name == "resource")
        last = dict(options)
        queue_size = int(last.get("bsp_max_queue_size", 2048))
        processor = BatchSpanProcessor(
            OTLPSpanExporter(last.get("url"), timeout=_EXPORT_TIMEOUT_S),
            max_queue_size=queue_size,
            schedule_delay_millis=max(1, int(last.get("bsp_schedule_delay", 5000))),
            max_export_batch_size=min(queue_size, int(last.get("bsp_max_export_batch_size", 512))),
        )
        # Triton has done the sampling.
        self._provider = TracerProvider(ALWAYS_ON, Resource.create(resource), shutdown_on_exit=False)
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("triton_omni", __version__)
        self._requests: dict[str, Span] = {}

    def of_coordinator(self, coordinator: Worker[RequestJob]) -> Worker[RequestJob]:
        return _Observed(coordinator, self._trace_request)

    def of_stage(self, stage: Worker[Any]) -> Worker[Any]:
        return _Observed(stage, self._trace_job)

    def close(self) -> None:
        self._provider.shutdown()

    def _trace_request(self, job: RequestJob, emit: Emit) -> Emit:
        if not job.trace:
            return emit
        parent = TraceContextTextMapPropagator().extract(job.trace)
        span = self._requests[job.id] = self._tracer.start_span("request", parent)
        _set(span, request_id=job.request_id)
        tokens = Counter[str]()  # of all samples, while the timings are those of the last

        def observe(event: Event) -> None:
            if isinstance(event, Sample):
                tokens.update(event.info["usage"], cached_tokens=event.info["cached_tokens"])
                _set(span, **tokens)
                _set(span, **{f"{phase}_ms": value for phase, value in event.info["timings_ms"].items()})
            if isinstance(event, Ending):
                _end(self._requests.pop(job.id), event)
            emit(event)

        return observe

    def _trace_job(self, job: TextJob | ImageSpanJob | DenoiseJob, emit: Emit) -> Emit:
        if (request := self._requests.get(job.id.partition(".")[0])) is None:  # see `RequestContext.header`
            return emit
        name, attributes = _describe(job)
        span, decoded = self._tracer.start_span(name, set_span_in_context(request)), 0
        _set(span, **attributes)

        def observe(event: Event) -> None:
            nonlocal decoded
            if isinstance(event, Tokens):
                if not decoded:
                    span.add_event("first token")
                decoded += len(event.ids)
                _set(span, decoded_tokens=decoded)
            if isinstance(event, Finished | Tokens):
                _set(span, **{f"{phase}_ms": round(1000 * s, 2) for phase, s in event.seconds.items()})
            if isinstance(event, Ending):
                _end(span, event)
            emit(event)

        return observe


@dataclass(frozen=True)
class _Observed:
    worker: Worker[Any]
    observe: Callable[[Any, Emit], Emit]

    def submit(self, job: Any, emit: Emit) -> None:
        self.worker.submit(job, self.observe(job, emit))

    def abort(self, job_id: str) -> None:
        self.worker.abort(job_id)

    def close(self) -> None:
        self.worker.close()


def _describe(job: TextJob | ImageSpanJob | DenoiseJob) -> tuple[str, dict[str, int]]:
    if isinstance(job, TextJob):
        sizes = {"prefix_tokens": slot_count(job.prefix), "tokens": len(job.ids)}
        return "ar decode" if job.decoding else "ar prefill", sizes
    sizes = dict(zip(("width", "height"), job.size, strict=True))
    if isinstance(job, ImageSpanJob):
        return "dit encode vae" if job.noise else "dit encode vit", sizes
    return "dit denoise", {**sizes, "num_inference_steps": job.time_points}


def _set(span: Span, **attributes: str | float) -> None:
    span.set_attributes({f"triton_omni.{name}": value for name, value in attributes.items()})


def _end(span: Span, ending: Ending) -> None:
    """An error's text may quote the request, so only its code leaves the server."""
    outcome = ending.failure.code if isinstance(ending, Failed) else "success"
    _set(span, outcome=outcome)
    if outcome not in ("success", Cancelled.code):  # a stop string cancels its job
        span.set_status(StatusCode.ERROR, outcome)
    span.end()
