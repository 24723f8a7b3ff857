"""Runs a plan's rounds. An action waits for the spans that it reads, decodes or draws, and may add spans."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image

from triton_omni.api import images
from triton_omni.api.errors import Reason, StageFailed
from triton_omni.api.images import Size
from triton_omni.bagel.spec.geometry import fit_for_vae, latent_cells
from triton_omni.coordinator.canvas import Canvas
from triton_omni.coordinator.plan import Drawing, Reply, RequestPlan, Round, Thought
from triton_omni.coordinator.planner import Planner
from triton_omni.coordinator.progress import PartProgress
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.shared_cache import CacheHandle
from triton_omni.coordinator.source_images import SourceImages
from triton_omni.coordinator.span_tree import ImageSpan, SpanTree, TextSpan
from triton_omni.coordinator.transcript import Transcript
from triton_omni.jobs.costs import Work
from triton_omni.jobs.messages import (
    AnswerPart,
    DenoiseJob,
    Event,
    Finished,
    ImageSpanJob,
    Inpainting,
    Picture,
    PictureFile,
    Stepped,
    TextJob,
    Tokens,
    Upload,
    Worker,
)
from triton_omni.jobs.ticket import Blob, Prefix, Ticket, slot_count
from triton_omni.kv.store import Store

_Value = TypeVar("_Value")

_REPLY_COPIES, _REGION_GROWTH_BYTES = 3, 2 << 20
_LOGPROB_BYTES = 100  # of JSON, for one token


@dataclass(frozen=True)
class Stages:
    ar: Worker[TextJob]
    dit: Worker[ImageSpanJob | DenoiseJob]
    store: Store
    dit_replicas: Callable[[], int] = lambda: 1  # counts those that take work now
    agree: Callable[[], bool] = lambda: True  # false if a stage has been loaded again as another model


@dataclass(frozen=True)
class RoundRecord:
    parts: list[int]
    branches: dict[str, Prefix]  # those of its picture, or else the context of its text
    seconds: dict[str, float]
    work: Work | None  # of its picture


class Generation:
    def __init__(
        self,
        plan: RequestPlan,
        sources: SourceImages,
        canvas: Canvas,
        planner: Planner,
        stages: Stages,
        context: RequestContext,
        cache: CacheHandle,
        progress: Callable[[int], PartProgress],
        queue_picture: Callable[[Drawing | None], None],
        upload: Upload | None,
    ) -> None:
        self._plan, self._request, self._sources, self._canvas = plan, plan.request, sources, canvas
        self._planner, self._markers = planner, planner.tokenizer.markers
        self._stages, self._context, self._cache, self._progress = stages, context, cache, progress
        self._queue_picture = queue_picture
        self._lora = replace(plan.lora, upload=upload) if plan.lora else None
        self.tree = SpanTree(plan.branches)
        for span, ticket in cache.hits.items():
            self.tree.publish(span, ticket)
        self.transcripts: dict[int, Transcript] = {}  # these three are by part
        self._pictures: dict[int, Picture | PictureFile] = {}
        self._after_trigger: dict[int, Prefix] = {}  # where decoding can go on from
        self.rounds: list[RoundRecord] = []
        self.finish_reason = "stop"
        self.trajectory: NDArray[np.uint8] | None = None
        # An interleaved answer may never draw, so its guidance branches wait until a text asks for a picture.
        self._wanted = ["gen"] if self._request.interleaves else [*plan.branches]
        self._drawn: dict[int, Image.Image] = {}  # by part, before the canvas has finished them
        self._drawn_pixels: dict[Size, bytes] = {}  # the last picture, at the size of each of its spans

    def run(self) -> tuple[AnswerPart, ...]:
        """Return the answer's parts."""
        current: Round | None = self._plan.first_round
        while current:
            self._run_round(current)
            current = self._follow(current) if self._request.interleaves else None
        # `info` must not list a branch that was never computed.
        self.tree.branches = {name: self.tree.branches[name] for name in self._wanted}
        texts = {part: transcript.finish() for part, transcript in self.transcripts.items()}
        if entries := sum(len(transcript.logprobs) for transcript in self.transcripts.values()):
            self._require_room(entries * (1 + self._request.top_logprobs) * _LOGPROB_BYTES)
        parts: dict[int, AnswerPart] = {**texts, **self._pictures}
        return tuple(parts[part] for part in range(len(parts)))

    # Rounds

    def _run_round(self, current: Round) -> None:
        """Only an action that adds spans holds up the next one."""
        context, parts, work = self._context, set[int](), None
        for action in current.actions:
            parts.add(action.part)
            match action:
                case Thought():
                    if not self._think(action):
                        break
                case Reply():
                    self._reply(action)
                case Drawing():
                    self._draw(action)
                    work = action.work
        context.wait_for_all()
        for part in parts & self.transcripts.keys():
            self.finish_reason = self.transcripts[part].finish_reason

        context.seconds["total"] = time.monotonic() - context.started
        before = sum((Counter(each.seconds) for each in self.rounds), Counter[str]())
        seconds = {phase: value - before[phase] for phase, value in context.seconds.items()}
        branches = self._join(*(self._wanted if work else ["gen"]))
        self.rounds.append(RoundRecord(sorted(parts), branches, seconds, work))

    def _follow(self, previous: Round) -> Round | None:
        """Send the picture of an interleaved answer's round, and return the next round if there is one."""
        part, following = previous.actions[-1].part, None
        if not isinstance(picture := self._pictures.get(part), Picture):
            return None
        self._queue_picture(None)
        if len(self.rounds) < self._plan.most_rounds:
            following = self._planner.after(self._plan, previous)
            self._read_picture(self._drawn.pop(part), following.reads)
        else:
            self.finish_reason = "length"
        self._pictures[part] = self._progress(part).picture(picture)  # encoded while its span is computed
        return following

    def _read_picture(self, picture: Image.Image, spans: tuple[ImageSpan, ...]) -> None:
        """Add a picture to `gen`. It is read from its 8-bit pixels, as a source is, never from its latent."""
        with self._context.timing("read"):
            fitted = images.resize(picture, fit_for_vae(Size(*picture.size), self._planner.config))
        for span in spans:
            with self._context.timing("read"):
                self._drawn_pixels[span.size] = images.resize(fitted, span.size).tobytes()
            self.tree.extend("gen", span)
            self._start_spans()

    # Spans

    def _start_spans(self) -> None:
        for number in self.tree.start_ready(self._wanted):
            self._start_span(number)

    def _wait(self, outcome: Callable[[], _Value | None]) -> _Value:
        """Keep computing the spans of every wanted branch until there is an outcome."""

        def advance() -> _Value | None:
            self._start_spans()
            return outcome()

        return self._context.wait(advance)

    def _join(self, *branches: str) -> dict[str, Prefix]:
        return self._wait(lambda: self.tree.join(branches))

    def _start_span(self, number: int) -> None:
        span, prefix, context = self.tree.spans[number], self.tree.prefix_of(number), self._context
        lora = self._lora if isinstance(span, ImageSpan) and span.lora else None

        def publish(event: Event) -> None:
            self.tree.publish(number, self._cache.offer(number, _ticket(event), lora.digest if lora else ""))

        if isinstance(span, ImageSpan):
            with context.timing("read"):
                if span.source is None:
                    pixels = self._drawn_pixels[span.size]
                else:
                    pixels = self._sources.pixels(span.source, span.size, context, from_file=span.from_file)
            image_job = ImageSpanJob(
                **context.header(),
                prefix=prefix,
                pixels=self._stages.store.put(context.open_key(), pixels),
                size=span.size,
                noise=span.noise,
                lora=lora,
                publish_key=context.open_key(),
            )
            context.start("dit", self._stages.dit, image_job, publish)
        else:
            text_job = TextJob(
                **context.header(), prefix=prefix, ids=span.ids, publish_key=context.open_key()
            )
            context.start("ar", self._stages.ar, text_job, publish)

    # Actions

    def _think(self, thought: Thought) -> bool:
        """Return whether a picture is to follow.

        BAGEL reads a thought's text tokenised again. The decoded KV is kept as far as the ids agree.
        """
        prefix, markers, tokenizer = self._join("gen")["gen"], self._markers, self._planner.tokenizer
        # As a trigger, the closing marker is just the thought's natural end.
        triggers = () if self._plan.trigger == markers.text_end else (self._plan.trigger,)
        opening, begun = (self._plan.opening, self._request.answer_prefix) if thought.part == 0 else ((), "")
        endings = self._decode(
            thought.part, prefix, (markers.text_start, *opening), triggers, self._context.open_key()
        )
        transcript, request = self.transcripts[thought.part], self._request
        self._wait(lambda: bool(endings) or transcript.met_stop_string)
        if request.interleaves and (
            request.draw_marker not in begun + transcript.finish() or transcript.met_stop_string
        ):
            return False
        ticket, decoded = _ticket(endings[0]), (*opening, *transcript.ids)
        if transcript.ids and decoded[-1] in triggers:
            self._after_trigger[thought.part] = (*prefix, ticket)

        again = (*opening, *tokenizer.encode_with_markers(tokenizer.decode(transcript.ids)))
        if request.interleaves and len(again) > len(opening) + self._plan.max_tokens:
            again = decoded  # invalid UTF-8 can grow, and the rest of the room is the later rounds'
        if len(again) > (room := self._planner.longest_branch - slot_count(prefix) - 2):
            again, transcript.finish_reason = again[:room], "length"
        kept = 0
        while kept < min(ticket.tokens - 1, len(again)) and decoded[kept] == again[kept]:
            kept += 1
        for branch in thought.readers:
            beginning = self.tree.extend(branch, TextSpan((markers.text_start, *again[:kept]), "thought"))
            if branch == "gen":  # any other branch has another prefix, and must compute its own KV
                self.tree.publish(beginning, ticket.trimmed(1 + kept))
            self.tree.extend(branch, TextSpan((*again[kept:], markers.text_end), "thought"))
        return True

    def _reply(self, reply: Reply) -> None:
        if (begun := self.transcripts.get(reply.part)) is None:
            ids = (*reply.question, self._markers.text_start, *self._plan.opening)
            self._decode(reply.part, self._join("gen")["gen"], ids)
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
            draws = sum(len(each.ids) + 1 for each in self.transcripts.values())
            self.transcripts[part] = Transcript(
                self._plan, self._planner.tokenizer, self._progress(part), draws, self._prompt_ids(ids)
            )
        transcript, context, endings = self.transcripts[part], self._context, list[Event]()
        sampling = transcript.sampling(triggers)
        job = TextJob(**context.header(), prefix=prefix, ids=ids, decoding=sampling, publish_key=publish_key)

        def listen(event: Event) -> None:
            if not isinstance(event, Tokens):
                endings.append(event)
                return
            transcript.add(event, sampling)
            if transcript.met_stop_string:
                context.stop(job.id)

        context.start("ar", self._stages.ar, job, listen)
        return endings

    def _prompt_ids(self, last: tuple[int, ...]) -> tuple[int, ...]:
        """The tokens that a new text has read, which only a repetition penalty needs."""
        if self._request.repetition_penalty == 1:
            return ()
        spans = (self.tree.spans[number] for number in self.tree.branches["gen"])
        of_a_picture = self._markers.image_start, self._markers.image_end
        return tuple(set(last).union(*(s.ids if isinstance(s, TextSpan) else of_a_picture for s in spans)))

    def _draw(self, drawing: Drawing) -> None:
        self._wanted = [*self.tree.branches]
        if self._request.interleaves:  # any other picture has been in the queue since its admission
            self._queue_picture(drawing)
        branches, request, context = self._join(*self._wanted), self._request, self._context
        progress = self._progress(drawing.part)
        inpainting = self._publish_mask(drawing.size) if self._plan.masked else None
        job = DenoiseJob(
            **context.header(),
            branches=branches,
            size=drawing.size,
            noise=drawing.noise,
            time_points=request.num_inference_steps,
            timestep_shift=request.timestep_shift,
            guidance=drawing.guidance,
            work=drawing.work,
            output_keys={name: context.open_key() for name in self._plan.output_sizes(drawing)},
            step_cache=request.step_cache,
            previews=request.previews,
            priority=request.priority,
            group=context.group,
            lora=self._lora,
            inpainting=inpainting,
            sde=self._plan.sde,
        )

        def listen(event: Event) -> None:
            if isinstance(event, Stepped):
                progress.step(event.step, event.steps)
                if event.preview:
                    preview = self._finish(Image.frombytes("RGB", drawing.size, event.preview))
                    progress.preview(event.step, event.steps, preview)
            elif isinstance(event, Finished) and event.outputs.keys() == job.output_keys.keys():
                self._pictures[drawing.part] = self._fetch(drawing, event.outputs)
            else:
                raise StageFailed("dit: denoising ended without a picture")

        context.start("dit", self._stages.dit, job, listen)

    def _publish_mask(self, size: Size) -> Inpainting:
        with self._context.timing("read"):
            cells = latent_cells(size, self._planner.config)
            data = self._canvas.source_pixels(size), self._canvas.marked_cells(cells)
        return Inpainting(*(self._stages.store.put(self._context.open_key(), each) for each in data))

    def _finish(self, drawn: Image.Image, latent: bytes = b"") -> Picture:
        request, pixels = self._request, self._canvas.finish(drawn).tobytes()
        return Picture(self._canvas.size, pixels, request.output_format, request.output_compression, latent)

    def _fetch(self, drawing: Drawing, outputs: dict[str, Blob]) -> Picture | PictureFile:
        store = self._stages.store
        if trajectory := outputs.get("trajectory"):
            self.trajectory = store.get(trajectory)
            self._context.release(trajectory.key)  # its copy in the outbox takes this room
        data = {name: store.get(blob).tobytes() for name, blob in outputs.items() if blob is not trajectory}
        drawn = self._drawn[drawing.part] = Image.frombytes("RGB", drawing.size, data["pixels"])
        picture, file = self._finish(drawn, data.get("latent", b"")), b""
        if picture.size != drawing.size and not self._request.interleaves:
            file = picture.encode()  # up to 50 MB of pixels would hold up the poll that all requests share
        self._require_room((len(self._pictures) + 1) * (len(file or picture.pixels) + len(picture.latent)))
        return PictureFile(file, picture.latent) if file else picture

    def _require_room(self, reply_bytes: int) -> None:
        """If the reply lacked room later, inside the ensemble, Triton's error would not carry our code."""
        self._stages.store.require_room(_REPLY_COPIES * reply_bytes + _REGION_GROWTH_BYTES)


def _ticket(event: Event) -> Ticket:
    if not isinstance(event, Finished) or event.ticket is None:
        raise StageFailed("missing KV: a span's job ended without a ticket", Reason.KV_LOST)
    return event.ticket
