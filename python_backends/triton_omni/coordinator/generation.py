"""Runs a plan's rounds. Each waits for the spans that it reads, then decodes or draws, and may add spans."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from triton_omni.api.errors import Reason, StageFailed
from triton_omni.coordinator.plan import Drawing, Planner, Reply, RequestPlan, Thought
from triton_omni.coordinator.progress import PartProgress
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.shared_cache import CacheHandle
from triton_omni.coordinator.source_images import SourceImages
from triton_omni.coordinator.span_tree import ImageSpan, SpanTree, TextSpan
from triton_omni.coordinator.transcript import Transcript
from triton_omni.jobs.messages import (
    DenoiseJob,
    Event,
    Finished,
    ImageSpanJob,
    Picture,
    Stepped,
    TextJob,
    Tokens,
    Worker,
)
from triton_omni.jobs.ticket import Blob, Prefix, Ticket, slot_count
from triton_omni.kv.store import Store

_Value = TypeVar("_Value")

_REPLY_COPIES, _REGION_GROWTH_BYTES = 3, 2 << 20


@dataclass(frozen=True)
class Stages:
    ar: Worker[TextJob]
    dit: Worker[ImageSpanJob | DenoiseJob]
    store: Store
    dit_replicas: Callable[[], int] = lambda: 1  # counts those that take work now
    agree: Callable[[], bool] = lambda: True  # false if a stage has been loaded again as another model


def output_sizes(plan: RequestPlan, drawing: Drawing) -> dict[str, int]:
    """The bytes of each output that the request wants of a drawing."""
    latent = {"latent": 4 * drawing.noise.count} if plan.request.return_latent else {}
    return {"pixels": 3 * math.prod(drawing.size), **latent}


class Generation:
    def __init__(
        self,
        plan: RequestPlan,
        sources: SourceImages,
        planner: Planner,
        stages: Stages,
        context: RequestContext,
        cache: CacheHandle,
        progress: Callable[[int], PartProgress],
    ) -> None:
        self._plan, self._request, self._sources = plan, plan.request, sources
        self._planner, self._markers = planner, planner.tokenizer.markers
        self._stages, self._context, self._cache, self._progress = stages, context, cache, progress
        self.tree = SpanTree(plan.branches)
        for span, ticket in cache.hits.items():
            self.tree.publish(span, ticket)
        self.transcripts: dict[int, Transcript] = {}  # these three are by part
        self._pictures: dict[int, Picture] = {}
        self._after_trigger: dict[int, Prefix] = {}  # where decoding can go on from

    def run(self) -> tuple[str | Picture, ...]:
        """Return the answer's parts. Only a round that adds spans holds up the next one."""
        for each in self._plan.rounds:
            match each:
                case Thought():
                    self._think(each)
                case Reply():
                    self._reply(each)
                case Drawing():
                    self._draw(each)
        self._context.wait_for_all()
        texts = {part: transcript.finish() for part, transcript in self.transcripts.items()}
        parts: dict[int, str | Picture] = {**texts, **self._pictures}
        return tuple(parts[part] for part in range(len(parts)))

    # Spans

    def _wait(self, outcome: Callable[[], _Value | None]) -> _Value:
        """Keep computing the spans of every branch until there is an outcome."""

        def advance() -> _Value | None:
            for number in self.tree.start_ready():
                self._start_span(number)
            return outcome()

        return self._context.wait(advance)

    def _join(self, *branches: str) -> dict[str, Prefix]:
        return self._wait(lambda: self.tree.join(branches))

    def _start_span(self, number: int) -> None:
        span, prefix, context = self.tree.spans[number], self.tree.prefix_of(number), self._context

        def publish(event: Event) -> None:
            self.tree.publish(number, self._cache.offer(number, _ticket(event)))

        if isinstance(span, ImageSpan):
            pixels = self._sources.pixels(span.source, span.size, context)
            image_job = ImageSpanJob(
                **context.header(),
                prefix=prefix,
                pixels=self._stages.store.put(context.open_key(), pixels),
                size=span.size,
                noise=span.noise,
                lora=span.lora,
                publish_key=context.open_key(),
            )
            context.start("dit", self._stages.dit, image_job, publish)
        else:
            text_job = TextJob(
                **context.header(), prefix=prefix, ids=span.ids, publish_key=context.open_key()
            )
            context.start("ar", self._stages.ar, text_job, publish)

    # Rounds

    def _think(self, thought: Thought) -> None:
        """BAGEL reads a thought's text tokenised again. The decoded KV is kept as far as the ids agree."""
        prefix, markers, tokenizer = self._join("gen")["gen"], self._markers, self._planner.tokenizer
        # As a trigger, the closing marker is just the thought's natural end.
        triggers = () if self._plan.trigger == markers.text_end else (self._plan.trigger,)
        endings = self._decode(
            thought.part, prefix, (markers.text_start,), triggers, self._context.open_key()
        )
        ticket, transcript = _ticket(self._wait(lambda: endings)[0]), self.transcripts[thought.part]
        decoded = transcript.ids
        if decoded and decoded[-1] in triggers:
            self._after_trigger[thought.part] = (*prefix, ticket)

        again = tokenizer.encode_with_markers(tokenizer.decode(decoded))
        if len(again) > (room := self._planner.longest_branch - slot_count(prefix) - 2):
            again, transcript.finish_reason = again[:room], "length"
        kept = 0
        while kept < min(ticket.tokens - 1, len(again)) and decoded[kept] == again[kept]:
            kept += 1
        beginning = self.tree.extend("gen", TextSpan((markers.text_start, *again[:kept]), "thought"))
        self.tree.publish(beginning, ticket.trimmed(1 + kept))
        self.tree.extend("gen", TextSpan((*again[kept:], markers.text_end), "thought"))

    def _reply(self, reply: Reply) -> None:
        if (begun := self.transcripts.get(reply.part)) is None:
            self._decode(reply.part, self._join("gen")["gen"], (*reply.question, self._markers.text_start))
        elif prefix := self._after_trigger.get(reply.part):
            if len(begun.ids) < self._plan.max_tokens:
                self._decode(reply.part, prefix, (self._plan.trigger,))
            else:
                begun.finish_reason = "length"

    def _decode(
        self,
        part: int,
        prefix: Prefix,
        ids: tuple[int, ...],
        triggers: tuple[int, ...] = (),
        publish_key: str | None = None,
    ) -> list[Event]:
        """Start a job that adds to a part's text. The list that is returned receives the job's ending."""
        if part not in self.transcripts:
            self.transcripts[part] = Transcript(self._plan, self._planner.tokenizer, self._progress(part))
        transcript, context, endings = self.transcripts[part], self._context, list[Event]()
        sampling = transcript.sampling(triggers)
        job = TextJob(**context.header(), prefix=prefix, ids=ids, decoding=sampling, publish_key=publish_key)

        def listen(event: Event) -> None:
            if not isinstance(event, Tokens):
                endings.append(event)
                return
            transcript.add(event.ids, sampling)
            if transcript.met_stop_string:
                context.stop(job.id)

        context.start("ar", self._stages.ar, job, listen)
        return endings

    def _draw(self, drawing: Drawing) -> None:
        branches, request, context = self._join(*self.tree.branches), self._request, self._context
        progress = self._progress(drawing.part)
        job = DenoiseJob(
            **context.header(),
            branches=branches,
            size=drawing.size,
            noise=drawing.noise,
            time_points=request.num_inference_steps,
            timestep_shift=request.timestep_shift,
            guidance=drawing.guidance,
            work=drawing.work,
            output_keys={name: context.open_key() for name in output_sizes(self._plan, drawing)},
            step_cache=request.step_cache,
            previews=request.previews,
            priority=request.priority,
            group=context.group,
            lora=self._plan.lora,
        )

        def listen(event: Event) -> None:
            if isinstance(event, Stepped):
                progress.step(event.step, event.steps)
                if event.preview:
                    preview = Picture(drawing.size, event.preview, request.output_format)
                    progress.preview(event.step, event.steps, preview)
            elif isinstance(event, Finished) and event.outputs.keys() == job.output_keys.keys():
                self._pictures[drawing.part] = self._fetch(drawing, event.outputs)
            else:
                raise StageFailed("dit: denoising ended without a picture")

        context.start("dit", self._stages.dit, job, listen)

    def _fetch(self, drawing: Drawing, outputs: dict[str, Blob]) -> Picture:
        store, size = self._stages.store, sum(blob.size for blob in outputs.values())
        # If the reply lacked room later, inside the ensemble, Triton's error would not carry our code.
        store.require_room(_REPLY_COPIES * size + _REGION_GROWTH_BYTES)
        data = {name: store.get(blob).tobytes() for name, blob in outputs.items()}
        return Picture(drawing.size, data["pixels"], self._request.output_format, data.get("latent", b""))


def _ticket(event: Event) -> Ticket:
    if not isinstance(event, Finished) or event.ticket is None:
        raise StageFailed("missing KV: a span's job ended without a ticket", Reason.KV_LOST)
    return event.ticket
