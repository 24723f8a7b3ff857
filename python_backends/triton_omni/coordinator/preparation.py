"""The slow checks of an admitted request: compiles its grammar, reads its files, and plans its samples."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from triton_omni.api.conversation import DroppedImage, ImagePart, MaskPart, Part, TextPart
from triton_omni.api.errors import InvalidArgument
from triton_omni.api.images import Size
from triton_omni.api.json_inputs import read_logit_bias
from triton_omni.api.request import Request
from triton_omni.bagel.files.grammar import Grammars, Thought
from triton_omni.bagel.files.tokenizer import THOUGHT_OPENING
from triton_omni.coordinator.canvas import Canvas
from triton_omni.coordinator.image_decoder import ImageDecoder
from triton_omni.coordinator.lease import Leases
from triton_omni.coordinator.plan import RequestPlan
from triton_omni.coordinator.planner import Planner
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.source_images import SourceImages
from triton_omni.coordinator.thoughts import Place, ThoughtParser
from triton_omni.jobs.history import drop_oldest, edited_picture
from triton_omni.jobs.intake import CheckedRequest

_THOUGHT_ROOM = Request.model_fields["max_tokens"].default  # no picture is dropped for a longer one
_THOUGHT_LEFT: dict[Place, Thought] = {Place.START: "optional", Place.THOUGHT: "open"}


@dataclass(frozen=True)
class Prepared:
    plans: list[RequestPlan]  # one for each sample; they share the rest
    sources: SourceImages
    canvas: Canvas
    dropped: list[str]  # the fields of the pictures that the model does not read


@dataclass(frozen=True)
class Preparer:
    planner: Planner
    leases: Leases
    decoder: ImageDecoder
    grammars: Grammars

    def prepare(self, checked: CheckedRequest, context: RequestContext, samples: int) -> Prepared:
        request, parts = checked.request.model_copy(update={"timeout_ms": context.timeout_ms}), checked.parts
        begun = request.answer_prefix.strip()
        if begun and THOUGHT_OPENING not in begun and not request.draws:
            request = request.model_copy(update={"think": False})  # a thought cannot follow a begun answer
        self._check_bias(request)
        grammar = self._compile(request)
        files = [part for part in parts if isinstance(part, ImagePart)]
        if files:  # what is wrong with the rest is refused before any file is read
            self.planner.plan(request, [part.text for part in parts if isinstance(part, TextPart)])
        mask = next((part for part in parts if isinstance(part, MaskPart)), None)
        sources = SourceImages([*files, mask] if mask else files, request.cache_scope, self.decoder, context)
        sizes, edited = sources.upright_sizes(context), edited_picture(files)

        def plan(request: Request, dropped: int) -> RequestPlan:
            earlier = _texts_and_sizes(drop_oldest(parts, dropped), sizes[dropped:])
            masked = sizes[edited] if mask else None
            planned = self.planner.plan(request, earlier, dropped, masked, context.adapter)
            return replace(planned, grammar=grammar)

        # An answer in text may be about any of the pictures, so it is refused instead.
        first, dropped = self._fit(partial(plan, request), max(edited, 0) if request.draws else 0)
        others = (
            plan(request.model_copy(update={"seed": first.seed + i}), dropped) for i in range(1, samples)
        )
        size = Size(first.request.width or 0, first.request.height or 0)
        canvas = Canvas(size, sources.masked(edited, size, context) if mask else None)
        fields = [part.field for part in drop_oldest(parts, dropped) if isinstance(part, DroppedImage)]
        return Prepared([first, *others], sources, canvas, fields)

    def _fit(self, plan_without: Callable[[int], RequestPlan], most: int) -> tuple[RequestPlan, int]:
        """Drop the fewest pictures, up to `most`, that leave room for the request and its thought."""
        for dropped in range(most):
            with suppress(InvalidArgument):
                self.leases.check(plan := plan_without(dropped))
                if not 0 < plan.max_tokens < min(plan.request.max_tokens, _THOUGHT_ROOM):
                    return plan, dropped
        self.leases.check(plan := plan_without(most))
        return plan, most

    def _check_bias(self, request: Request) -> None:
        vocabulary = self.planner.config.transformer.vocabulary
        if (token := max(read_logit_bias(request.logit_bias), default=0)) >= vocabulary:
            raise InvalidArgument(
                f"logit_bias has the token {token}: this model's ids end at {vocabulary - 1}"
            )

    def _compile(self, request: Request) -> str:
        if (constraint := request.constraint) is None:
            return ""
        place, name = ThoughtParser(request.think, request.answer_prefix).place, request.constraint_name
        if place is Place.ANSWER and request.answer_prefix.strip():
            raise InvalidArgument(f"{name} needs a whole answer to constrain, but this one has been begun")
        return self.grammars.compile(constraint, name, _THOUGHT_LEFT.get(place, "none"), request.cache_scope)


def _texts_and_sizes(parts: Sequence[Part], sizes: Sequence[Size]) -> list[str | Size]:
    remaining = iter(sizes)
    read = (part for part in parts if isinstance(part, TextPart | ImagePart))
    return [part.text if isinstance(part, TextPart) else next(remaining) for part in read]
