"""One planned request, from its first span to its picture or answer."""

from collections.abc import Callable
from dataclasses import dataclass

from triton_omni.api.errors import Reason, StageFailed
from triton_omni.coordinator.detokenizer import Detokenizer
from triton_omni.coordinator.join import Join
from triton_omni.coordinator.plan import (
    Drawing,
    ImageSpan,
    Planner,
    RequestPlan,
    TextSpan,
    Thought,
    ThoughtEnd,
)
from triton_omni.coordinator.progress import ProgressReporter
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.shared_cache import CacheHandle
from triton_omni.coordinator.source_images import SourceImages
from triton_omni.jobs.messages import (
    DenoiseJob,
    Event,
    Finished,
    ImageSpanJob,
    Picture,
    SamplingParams,
    Stepped,
    TextJob,
    Tokens,
    Worker,
)
from triton_omni.jobs.ticket import Blob, Prefix, Ticket, next_position, slot_count
from triton_omni.kv.store import Store


@dataclass(frozen=True)
class Stages:
    ar: Worker[TextJob]
    dit: Worker[ImageSpanJob | DenoiseJob]
    store: Store
    dit_replicas: Callable[[], int] = lambda: 1  # that take work now
    agree: Callable[[], bool] = lambda: True  # unless one has been loaded again as another model


class Generation:
    def __init__(
        self,
        plan: RequestPlan,
        sources: SourceImages,
        planner: Planner,
        stages: Stages,
        context: RequestContext,
        cache: CacheHandle,
        progress: ProgressReporter,
    ) -> None:
        self._plan, self._request, self._sources = plan, plan.request, sources
        self._planner, self._markers = planner, planner.tokenizer.markers
        self._stages, self._context, self._cache, self._progress = stages, context, cache, progress
        self._join = Join(plan.parents, plan.branches, cache.hits)
        self._thought_end: tuple[int, ...] = ()
        self._after_trigger: Prefix | None = None  # where decoding can go on from
        self._unfinished: dict[str, dict[str, float]] = {}  # each decoding job's seconds so far
        self.detokenizer = Detokenizer(
            planner.tokenizer, () if plan.drawing else plan.request.stop, plan.request.think
        )
        self.finish_reason = "stop"
        self.picture: Blob | None = None
        self.branch_sizes: dict[str, dict[str, int]] = {}

    def run(self) -> None:
        try:
            self._run()
        finally:  # a stop string ends a job early, and so does a failure after which the request runs again
            for seconds in self._unfinished.values():
                for activity, taken in seconds.items():
                    self._context.seconds[activity] += taken

    def _run(self) -> None:
        self._context.wait(self._advance_spans)
        branches = self._join.branches()
        assert branches is not None
        extra = len(self._plan.question)
        self.branch_sizes = {
            name: {"tokens": slot_count(prefix) + extra, "next_position": next_position(prefix) + extra}
            for name, prefix in branches.items()
        }
        if self._plan.drawing is None:
            self._decode(branches["gen"], (*self._plan.question, self._markers.text_start))
        else:
            self._denoise(self._plan.drawing, branches)
            if self._request.think and not self._request.stop_after_transfer:
                self._decode_beside_denoising(branches["gen"])
        self._context.wait_for_all()
        self._progress.finish(self.detokenizer.finish())

    # Spans

    def _advance_spans(self) -> bool:
        for index in self._join.start_ready():
            self._start_span(index)
        return self._join.branches() is not None

    def _start_span(self, index: int) -> None:
        span, prefix, key = self._plan.spans[index], self._join.prefix_of(index), self._context.open_key()

        def publish(event: Event) -> None:
            ticket = _ticket(event)
            if isinstance(span, Thought):
                self._join.publish(index, self._end_thought(prefix, ticket))
            else:
                self._join.publish(index, self._cache.offer(index, ticket))

        match span:
            case Thought():
                self._decode(prefix, (self._markers.text_start,), key, publish)
            case TextSpan() | ThoughtEnd():
                ids = span.ids if isinstance(span, TextSpan) else self._thought_end
                text_job = TextJob(**self._context.header(), prefix=prefix, ids=ids, publish_key=key)
                self._context.start("ar", self._stages.ar, text_job, publish)
            case ImageSpan():
                pixels = self._sources.pixels(span.source, span.size)
                image_job = ImageSpanJob(
                    **self._context.header(),
                    prefix=prefix,
                    pixels=self._stages.store.put(self._context.open_key(), pixels),
                    size=span.size,
                    noise=span.noise,
                    lora=self._plan.lora_of(span),
                    publish_key=key,
                )
                self._context.start("dit", self._stages.dit, image_job, publish)

    def _end_thought(self, prefix: Prefix, ticket: Ticket) -> Ticket:
        """BAGEL is conditioned on the thought's text, tokenised again. Keep the KV that agrees with that."""
        tokenizer, decoded = self._planner.tokenizer, self.detokenizer.ids
        if decoded[-1:] == [self._plan.trigger] and self._has_trigger:
            self._after_trigger = (*prefix, ticket)
        again = tokenizer.encode_with_markers(tokenizer.decode(decoded))
        if len(again) > (room := self._planner.longest_branch - slot_count(prefix) - 2):
            again, self.finish_reason = again[:room], "length"
        agreeing = 0
        while agreeing < min(ticket.tokens - 1, len(again)) and decoded[agreeing] == again[agreeing]:
            agreeing += 1
        self._thought_end = (*again[agreeing:], self._markers.text_end)
        return ticket.trimmed(1 + agreeing)

    # Decoding

    @property
    def _has_trigger(self) -> bool:
        """The closing marker as a trigger is just the thought's natural end."""
        return self._plan.trigger != self._markers.text_end

    def _decode(
        self,
        prefix: Prefix,
        ids: tuple[int, ...],
        thought_key: str | None = None,
        then: Callable[[Finished], None] | None = None,
    ) -> None:
        """Add to the transcript. With `thought_key`, stop at the trigger too and publish the KV."""
        request, so_far = self._request, len(self.detokenizer.ids)
        natural_end = () if request.ignore_eos else (self._markers.text_end,)
        decoding = SamplingParams(
            max_tokens=self._plan.max_tokens - so_far,
            stop_ids=(*natural_end, self._plan.trigger) if thought_key and self._has_trigger else natural_end,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            seed=self._plan.seed,
            first_draw=so_far,
        )
        job = TextJob(
            **self._context.header(), prefix=prefix, ids=ids, decoding=decoding, publish_key=thought_key
        )

        def listen(event: Event) -> None:
            if isinstance(event, Tokens):
                self._unfinished[job.id] = event.seconds
                self._progress.text(
                    "".join(self.detokenizer.add(token) for token in event.ids if token not in natural_end)
                )
                stopped = self.detokenizer.stopped or event.ids[-1] in decoding.stop_ids
                self.finish_reason = "stop" if stopped else "length"
                if self.detokenizer.stopped:
                    self._context.stop(job.id)
            elif isinstance(event, Finished):
                self._unfinished.pop(job.id, None)
                if then:
                    then(event)

        self._context.start("ar", self._stages.ar, job, listen)

    def _decode_beside_denoising(self, gen: Prefix) -> None:
        if self._request.kv_transfer_criteria == "prefill_finished":
            self._decode(gen, (self._markers.text_start,))
        elif self._after_trigger and len(self.detokenizer.ids) < self._plan.max_tokens:
            self._decode(self._after_trigger, (self._plan.trigger,))
        elif self._after_trigger:
            self.finish_reason = "length"

    # Denoising

    def _denoise(self, drawing: Drawing, branches: dict[str, Prefix]) -> None:
        job = DenoiseJob(
            **self._context.header(),
            branches=branches,
            size=drawing.size,
            noise=drawing.noise,
            time_points=self._request.num_inference_steps,
            timestep_shift=self._request.timestep_shift,
            guidance=drawing.guidance,
            step_cache=self._request.step_cache,
            previews=self._request.previews,
            priority=self._request.priority,
            call=self._context.call.id,
            lora=self._plan.lora,
            publish_key=self._context.open_key(),
        )

        def listen(event: Event) -> None:
            if isinstance(event, Stepped):
                self._progress.step(event.step, event.steps)
                if event.preview:
                    picture = Picture(drawing.size, event.preview, self._request.output_format)
                    self._progress.preview(event.step, event.steps, picture)
            elif isinstance(event, Finished) and event.picture:
                self.picture = event.picture
            else:
                raise StageFailed("dit: denoising ended without a picture")

        self._context.start("dit", self._stages.dit, job, listen)


def _ticket(event: Event) -> Ticket:
    if not isinstance(event, Finished) or event.ticket is None:
        raise StageFailed("missing KV: a span's job ended without a ticket", Reason.KV_LOST)
    return event.ticket
