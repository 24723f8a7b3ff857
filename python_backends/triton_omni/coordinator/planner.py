"""Turns a request into its plan."""

import itertools
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.api.images import Size
from triton_omni.api.request import LARGEST_OUTPUT_SIDE, SMALLEST_OUTPUT_SIDE, Request
from triton_omni.bagel.files.tokenizer import THINK_PROMPTS, Tokenizer
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.bagel.spec.geometry import (
    fit_for_benchmark_output,
    fit_for_benchmark_vit,
    fit_for_vae,
    fit_for_vit,
    size_to_draw,
)
from triton_omni.coordinator.plan import Action, Drawing, Reply, RequestPlan, Round, Thought
from triton_omni.coordinator.span_tree import ImageSpan, Span, TextSpan
from triton_omni.jobs.costs import Work, count_passes
from triton_omni.jobs.messages import Guidance, Lora, Noise

_SPAN_GROWTH = 4  # a span of earlier turns is complete at a quarter of the tokens before it


@dataclass(frozen=True)
class Planner:
    config: BagelConfig
    tokenizer: Tokenizer
    longest_branch: int
    longest_branch_reason: str

    @property
    def limit(self) -> str:
        return f"the limit, {self.longest_branch_reason}, is {self.longest_branch}"

    def plan(
        self,
        request: Request,
        context: Sequence[str | Size],
        first_source: int = 0,
        masked: Size | None = None,
        adapter: str = "",
    ) -> RequestPlan:
        """`context` is what comes before the prompt: texts, and the sizes of upright source images.

        The sources are numbered from `first_source`. `masked` is the size of the one that has a mask.
        `adapter` is the digest that the request's `lora` stood for when it arrived.
        """
        sources = [item for item in context if isinstance(item, Size)]
        seed = secrets.randbits(32) if request.seed is None else request.seed
        size = self._output_size(request, sources, masked)
        guidance = _guidance(request, editing=request.interleaves or (request.draws and bool(sources)))
        request = _with_defaults(request, seed, size, guidance)
        lora = Lora(adapter, request.lora_scale) if adapter and request.lora_scale else None

        system = [self._text("think", THINK_PROMPTS[request.modality])] if request.think else []
        earlier = self._context_spans(request, context, first_source, lora)
        prompt = self._text("text_input", request.text_input)
        begun = self._text("answer_prefix", request.answer_prefix)
        opening = begun.ids[1:-1]
        # Without a thought to go on from the prefix, a picture reads it as a whole text.
        said = [begun] if opening and request.modality == "image" and not request.think else []
        prompt_tokens = (
            sum(span.tokens for span in [*system, *earlier, prompt]) + len(opening) + 2 * len(said)
        )
        max_tokens = self._room_to_decode(request, prompt_tokens, earlier)

        actions: tuple[Action, ...] = (Reply(0, prompt.ids),)
        branches: dict[str, tuple[Span, ...]] = {"gen": (*system, *earlier)}
        if request.draws:
            branches = self._guided_branches(request, guidance, system, earlier, prompt)
            readers = (
                ("gen", "cfg_img") if request.recipe == "benchmark" and "cfg_img" in branches else ("gen",)
            )
            for name in readers:
                branches[name] += tuple(said)
            before = (Thought(0, readers),) if _waits_for_thought(request) else ()
            drawn = size_to_draw(size, self.config)
            work = self._work(request, guidance, drawn, prompt_tokens, branches, before)
            noise = self._noise(seed, _last_noise(earlier), drawn)
            drawing = Drawing(1 if max_tokens else 0, drawn, noise, guidance, work)
            beside = (Reply(0),) if request.think and not request.stop_after_transfer else ()
            actions = (*before, drawing, *beside)
        rounds = request.max_pictures if request.interleaves else 1
        trigger = self._trigger(request.kv_transfer_token)
        plan = RequestPlan(
            request, seed, branches, Round(actions), rounds, prompt_tokens, max_tokens, trigger, lora
        )
        return replace(plan, opening=opening, masked=masked is not None)

    def after(self, plan: RequestPlan, previous: Round) -> Round:
        """Plan the next round of an interleaved answer, as ThinkMorph runs it.

        The picture joins `gen` as a source would. The guidance branches stay as they were.
        """
        drawn = previous.drawing
        assert drawn is not None
        reads = self._image_spans(plan.request, None, drawn.size, drawn.noise, plan.lora)
        noise = self._noise(plan.seed, _last_noise(reads), drawn.size)
        work = drawn.work._replace(context=drawn.work.context + sum(span.tokens for span in reads))
        drawing = replace(drawn, part=drawn.part + 2, noise=noise, work=work)
        return Round((Thought(drawn.part + 1), drawing), reads)

    def _guided_branches(
        self,
        request: Request,
        guidance: Guidance,
        system: list[TextSpan],
        earlier: list[Span],
        prompt: TextSpan,
    ) -> dict[str, tuple[Span, ...]]:
        branches: dict[str, tuple[Span, ...]] = {"gen": (*system, *earlier, prompt)}
        if guidance.text_scale > 1:
            # The authors' script for WISE leaves out the system prompt, but those for edits keep it.
            is_bare = request.recipe == "benchmark" and not any(isinstance(s, ImageSpan) for s in earlier)
            branches["cfg_text"] = tuple(earlier) if is_bare else (*system, *earlier)
            if request.negative_prompt:
                branches["cfg_text"] += (self._text("negative_prompt", request.negative_prompt),)
                self._check_length("negative_prompt", sum(s.tokens for s in branches["cfg_text"]), earlier)
            if guidance.image_scale > 1:
                branches["cfg_img"] = (*system, *(s for s in earlier if isinstance(s, TextSpan)), prompt)
        return branches

    def _work(
        self,
        request: Request,
        guidance: Guidance,
        size: Size,
        tokens: int,
        branches: dict[str, tuple[Span, ...]],
        thoughts: Sequence[Thought],
    ) -> Work:
        # Equal branches are denoised once, but a thought will set its readers apart.
        readers = {name for thought in thoughts for name in thought.readers}
        distinct = len({(name in readers, spans) for name, spans in branches.items()})
        steps = request.num_inference_steps - 1
        passes = count_passes(steps, request.timestep_shift, request.step_cache, guidance.interval, distinct)
        return Work(size.patches(self.config.latent_stride), tokens, steps, passes)

    def _output_size(self, request: Request, sources: Sequence[Size], masked: Size | None) -> Size:
        if masked or not sources:
            default = masked or Size(self.config.largest_side, self.config.largest_side)
        elif request.recipe == "benchmark":
            default = fit_for_benchmark_output(sources[0], self.config)
        else:
            default = fit_for_vae(sources[-1], self.config)
        size = Size(request.width or default.width, request.height or default.height)
        if masked and not SMALLEST_OUTPUT_SIDE <= min(size) <= max(size) <= LARGEST_OUTPUT_SIDE:
            raise InvalidArgument(
                f"mask is for a picture of {masked.width}x{masked.height}: a result's sides must be from "
                f"{SMALLEST_OUTPUT_SIDE} to {LARGEST_OUTPUT_SIDE}, so ask for another size"
            )
        return size

    def _context_spans(
        self, request: Request, context: Sequence[str | Size], first_source: int, lora: Lora | None
    ) -> list[Span]:
        spans: list[Span] = []
        sources = itertools.count(first_source)
        for size, items in itertools.groupby(context, lambda item: item if isinstance(item, Size) else None):
            if isinstance(size, Size):
                for _ in items:
                    spans += self._image_spans(request, next(sources), size, _last_noise(spans), lora)
            else:
                spans += self._turns(map(str, items), sum(span.tokens for span in spans))
        return spans

    def _turns(self, texts: Iterable[str], tokens_before: int) -> list[TextSpan]:
        """Attention in text is causal, so neighbouring turns can be one span, and one job.

        A cut depends only on what is before it, so a growing chat keeps all its spans but the last.
        Each job loads its whole prefix. Spans grow geometrically, so that all loads together stay linear.
        """
        spans: list[TextSpan] = []
        ids: list[int] = []
        closed = 0
        for text in texts:
            ids += self._text("messages", text).ids
            self._check_length("messages", closed + len(ids), ())
            if _SPAN_GROWTH * len(ids) >= tokens_before + closed:
                spans.append(TextSpan(tuple(ids)))
                closed, ids = closed + len(ids), []
        return [*spans, TextSpan(tuple(ids))] if ids else spans

    def _image_spans(
        self, request: Request, source: int | None, size: Size, last: Noise | None, lora: Lora | None
    ) -> tuple[ImageSpan, ...]:
        """If nothing is drawn, the model sees a picture through the ViT alone."""
        fitted = fit_for_vae(size, self.config)
        if from_file := request.recipe == "benchmark":
            vae, vit = fitted, fit_for_benchmark_vit(size, self.config, draws=request.draws)
        else:
            vae, vit = fit_for_vae(fitted, self.config), fit_for_vit(fitted, self.config)
        seen = ImageSpan(source, vit, vit.patches(self.config.vit.patch) + 2, from_file=from_file)
        if not request.draws:
            return (seen,)
        assert request.seed is not None
        tokens = vae.patches(self.config.latent_stride) + 2
        return ImageSpan(source, vae, tokens, self._noise(request.seed, last, vae), lora), seen

    def _noise(self, seed: int, last: Noise | None, size: Size) -> Noise:
        """All noise of a request comes from one generator, whose latest draw was `last`."""
        earlier = (*last.earlier, last.count) if last else ()
        return Noise(seed, earlier, size.patches(self.config.latent_stride) * self.config.latent_size)

    def _text(self, field: str, text: str) -> TextSpan:
        # A megabyte takes a second to tokenise, but its start is enough to refuse it.
        end = self.longest_branch
        while end < len(text):
            if len(self.tokenizer.encode(text[:end])) > 2 * self.longest_branch:
                raise InvalidArgument(f"{field} is over {2 * self.longest_branch} tokens: {self.limit}")
            end *= 2
        markers = self.tokenizer.markers
        return TextSpan((markers.text_start, *self.tokenizer.encode(text), markers.text_end))

    def _room_to_decode(self, request: Request, prompt_tokens: int, earlier: Sequence[Span]) -> int:
        at_once = request.kv_transfer_criteria == "prefill_finished" and request.stop_after_transfer
        if request.modality == "image" and (at_once or not request.think):
            self._check_length("text_input", prompt_tokens, earlier)
            return 0
        markers = 2 if request.draws else 1
        self._check_length("text_input", prompt_tokens + markers + 1, earlier)
        if request.interleaves:  # its texts are never cut short to make room, as it is refused instead
            return request.max_tokens
        return min(request.max_tokens, self.longest_branch - prompt_tokens - markers)

    def _check_length(self, field: str, tokens: int, earlier: Sequence[Span]) -> None:
        if tokens > self.longest_branch:
            others = {"images" if isinstance(span, ImageSpan) else "messages" for span in earlier}
            raise InvalidArgument(
                f"{' with '.join([field, *sorted(others)])} needs {tokens} tokens: {self.limit}"
            )

    def _trigger(self, token: str) -> int:
        ids = self.tokenizer.encode_with_markers(token[:1024])
        if len(ids) != 1:
            raise InvalidArgument(f"kv_transfer_token is {quote(token)}: must be one token, not {len(ids)}")
        return ids[0]


def _last_noise(spans: Sequence[Span]) -> Noise | None:
    return next((span.noise for span in reversed(spans) if isinstance(span, ImageSpan) and span.noise), None)


def _waits_for_thought(request: Request) -> bool:
    return request.interleaves or (request.think and request.kv_transfer_criteria == "special_token")


def _guidance(request: Request, editing: bool) -> Guidance:
    """The defaults are those of the authors' app."""
    default_scale = 2.0 if editing else 1.0
    return Guidance(
        text_scale=request.cfg_text_scale,
        image_scale=default_scale if request.cfg_img_scale is None else request.cfg_img_scale,
        interval=request.cfg_interval or (0.0 if editing else 0.4, 1.0),
        renorm_type=request.cfg_renorm_type or ("text_channel" if editing else "global"),
        renorm_min=request.cfg_renorm_min,
    )


def _with_defaults(request: Request, seed: int, size: Size, guidance: Guidance) -> Request:
    writes_first = request.think or request.interleaves
    criteria = request.kv_transfer_criteria or ("special_token" if writes_first else "prefill_finished")
    return request.model_copy(
        update={
            "seed": seed,
            **size._asdict(),
            "cfg_img_scale": guidance.image_scale,
            "cfg_interval": guidance.interval,
            "cfg_renorm_type": guidance.renorm_type,
            "kv_transfer_criteria": criteria,
        }
    )
