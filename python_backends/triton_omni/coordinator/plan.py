"""Turns a request into the spans that it starts from, and the rounds that produce its answer."""

import itertools
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as dataclass_field

from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.api.images import Size
from triton_omni.api.request import Request
from triton_omni.bagel.files.tokenizer import THINK_PROMPTS, Tokenizer
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.bagel.spec.geometry import fit_for_vae, fit_for_vit
from triton_omni.coordinator.span_tree import ImageSpan, Span, TextSpan
from triton_omni.jobs.costs import Work, count_passes
from triton_omni.jobs.messages import Guidance, Lora, Noise

_SPAN_GROWTH = 4  # a span of earlier turns is complete at a quarter of the tokens before it


@dataclass(frozen=True)
class Thought:
    """A round that decodes up to the trigger, and adds the text to `gen` for the later rounds to read."""

    part: int  # of the answer


@dataclass(frozen=True)
class Reply:
    """A round that decodes text which nothing reads. After a thought, it goes on from the trigger."""

    part: int
    question: tuple[int, ...] = ()  # runs in the same job, so that a plain chat stores no KV


@dataclass(frozen=True)
class Drawing:
    """A round that denoises a picture from all branches."""

    part: int
    size: Size
    noise: Noise
    guidance: Guidance
    work: Work


Round = Thought | Reply | Drawing


@dataclass(frozen=True)
class RequestPlan:
    request: Request  # with every default filled in
    seed: int
    branches: dict[str, tuple[Span, ...]]  # as they are before the first round
    rounds: tuple[Round, ...]
    prompt_tokens: int
    max_tokens: int  # as far as the context allows; 0 if nothing is decoded
    trigger: int
    lora: Lora | None

    @property
    def drawing(self) -> Drawing | None:
        return next((each for each in self.rounds if isinstance(each, Drawing)), None)

    @property
    def added_tokens(self) -> int:
        """The most that rounds add to the tree. A thought is stored as decoded, and as tokenised again."""
        return sum(2 * self.max_tokens + 2 for each in self.rounds if isinstance(each, Thought))


@dataclass(frozen=True)
class Planner:
    config: BagelConfig
    tokenizer: Tokenizer
    longest_branch: int
    longest_branch_reason: str
    size_advice: str = ""
    adapters: Mapping[str, str] = dataclass_field(default_factory=dict)  # their digests, by name

    def plan(self, request: Request, context: Sequence[str | Size]) -> RequestPlan:
        """`context` is what comes before the prompt: texts, and the sizes of upright source images."""
        fitted = [fit_for_vae(item, self.config) for item in context if isinstance(item, Size)]
        seed = secrets.randbits(32) if request.seed is None else request.seed
        size = self._output_size(request, fitted)
        guidance = _guidance(request, editing=request.modality == "image" and bool(fitted))
        request = _with_defaults(request, seed, size, guidance)
        draws, lora = request.modality == "image", self.lora(request)

        system = [self._text("think", THINK_PROMPTS[request.modality])] if request.think else []
        earlier = self._context_spans(context, seed if draws else None, lora)
        prompt = self._text("text_input", request.text_input)
        prompt_tokens = sum(span.tokens for span in [*system, *earlier, prompt])
        max_tokens = self._room_to_decode(request, prompt_tokens, earlier)

        rounds: tuple[Round, ...] = (Reply(0, prompt.ids),)
        branches: dict[str, tuple[Span, ...]] = {"gen": (*system, *earlier)}
        if draws:
            branches = self._guided_branches(request, guidance, system, earlier, prompt)
            work = self._work(request, guidance, size, prompt_tokens, branches)
            drawing = Drawing(1 if max_tokens else 0, size, self._noise(seed, earlier, size), guidance, work)
            before = (Thought(0),) if _waits_for_thought(request) else ()
            beside = (Reply(0),) if request.think and not request.stop_after_transfer else ()
            rounds = (*before, drawing, *beside)
        trigger = self._trigger(request.kv_transfer_token)
        return RequestPlan(request, seed, branches, rounds, prompt_tokens, max_tokens, trigger, lora)

    def lora(self, request: Request) -> Lora | None:
        if not request.lora:
            if request.lora_scale != 1:
                raise InvalidArgument(f"lora_scale is {request.lora_scale}: it needs lora, an adapter's name")
            return None
        if request.lora not in self.adapters:
            known = ", ".join(self.adapters) or "no adapters; start it with --lora NAME=PATH"
            raise InvalidArgument(f"lora is {quote(request.lora)}: this server has {known}")
        return Lora(self.adapters[request.lora], request.lora_scale) if request.lora_scale else None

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
            branches["cfg_text"] = (*system, *earlier)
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
    ) -> Work:
        # Equal branches are denoised once, but a thought will set `gen` apart.
        grows = _waits_for_thought(request)
        distinct = len({(grows and name == "gen", spans) for name, spans in branches.items()})
        steps = request.num_inference_steps - 1
        passes = count_passes(steps, request.timestep_shift, request.step_cache, guidance.interval, distinct)
        return Work(size.patches(self.config.latent_stride), tokens, steps, passes)

    def _output_size(self, request: Request, fitted: Sequence[Size]) -> Size:
        largest, stride = self.config.largest_side, self.config.latent_stride
        default = fitted[-1] if fitted else Size(largest, largest)
        size = Size(request.width or default.width, request.height or default.height)
        for field, side in zip(size._fields, size, strict=True):
            if side > largest or side % stride:
                allowed = f"a multiple of {stride}, at most {largest} for this model"
                raise InvalidArgument(f"{field} is {side}: must be {allowed}{self.size_advice}")
        return size

    def _context_spans(
        self, context: Sequence[str | Size], seed: int | None, lora: Lora | None
    ) -> list[Span]:
        """`seed` is None if nothing is drawn. Then the model sees the sources through the ViT alone."""
        spans: list[Span] = []
        sources = itertools.count()
        for size, items in itertools.groupby(context, lambda item: item if isinstance(item, Size) else None):
            if isinstance(size, Size):
                for _ in items:
                    fitted = fit_for_vae(size, self.config)
                    spans += self._image_spans(next(sources), fitted, seed, lora, spans)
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
        self, source: int, size: Size, seed: int | None, lora: Lora | None, before: Sequence[Span]
    ) -> list[Span]:
        spans: list[Span] = []
        if seed is not None:
            vae = fit_for_vae(size, self.config)
            tokens = vae.patches(self.config.latent_stride) + 2
            spans.append(ImageSpan(source, vae, tokens, self._noise(seed, before, vae), lora))
        vit = fit_for_vit(size, self.config)
        return [*spans, ImageSpan(source, vit, vit.patches(self.config.vit.patch) + 2)]

    def _noise(self, seed: int, before: Sequence[Span], size: Size) -> Noise:
        earlier = tuple(span.noise.count for span in before if isinstance(span, ImageSpan) and span.noise)
        return Noise(seed, earlier, size.patches(self.config.latent_stride) * self.config.latent_size)

    def _text(self, field: str, text: str) -> TextSpan:
        # A megabyte takes a second to tokenise, but its start is enough to refuse it.
        end = self.longest_branch
        while end < len(text):
            if len(self.tokenizer.encode(text[:end])) > 2 * self.longest_branch:
                raise InvalidArgument(f"{field} is over {2 * self.longest_branch} tokens: {self._limit()}")
            end *= 2
        markers = self.tokenizer.markers
        return TextSpan((markers.text_start, *self.tokenizer.encode(text), markers.text_end))

    def _room_to_decode(self, request: Request, prompt_tokens: int, earlier: Sequence[Span]) -> int:
        at_once = request.kv_transfer_criteria == "prefill_finished" and request.stop_after_transfer
        if request.modality == "image" and (at_once or not request.think):
            self._check_length("text_input", prompt_tokens, earlier)
            return 0
        markers = 2 if request.modality == "image" else 1
        self._check_length("text_input", prompt_tokens + markers + 1, earlier)
        return min(request.max_tokens, self.longest_branch - prompt_tokens - markers)

    def _check_length(self, field: str, tokens: int, earlier: Sequence[Span]) -> None:
        if tokens > self.longest_branch:
            others = {"images" if isinstance(span, ImageSpan) else "messages" for span in earlier}
            raise InvalidArgument(
                f"{' with '.join([field, *sorted(others)])} needs {tokens} tokens: {self._limit()}"
            )

    def _limit(self) -> str:
        return f"the limit, {self.longest_branch_reason}, is {self.longest_branch}"

    def _trigger(self, token: str) -> int:
        ids = self.tokenizer.encode_with_markers(token[:1024])
        if len(ids) != 1:
            raise InvalidArgument(f"kv_transfer_token is {quote(token)}: must be one token, not {len(ids)}")
        return ids[0]


def _waits_for_thought(request: Request) -> bool:
    return request.think and request.kv_transfer_criteria == "special_token"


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
    criteria = request.kv_transfer_criteria or ("special_token" if request.think else "prefill_finished")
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
