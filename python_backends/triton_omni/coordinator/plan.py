"""What a request will do: the spans that it starts from, and the actions that produce its answer."""

import math
from dataclasses import dataclass

from triton_omni.api.images import Size
from triton_omni.api.request import Request
from triton_omni.coordinator.span_tree import ImageSpan, Span
from triton_omni.jobs.costs import Work
from triton_omni.jobs.messages import Guidance, Lora, Noise, SdeWindow


@dataclass(frozen=True)
class Thought:
    """Decode up to the trigger, and add the text to some branches for the later actions to read."""

    part: int  # of the answer
    readers: tuple[str, ...] = ("gen",)


@dataclass(frozen=True)
class Reply:
    """Decode text which nothing reads. After a thought, this goes on from the trigger."""

    part: int
    question: tuple[int, ...] = ()  # runs in the same job, so that a plain chat stores no KV


@dataclass(frozen=True)
class Drawing:
    """Denoise a picture from all branches."""

    part: int
    size: Size  # as it is drawn; the request has the size of the file
    noise: Noise
    guidance: Guidance
    work: Work


Action = Thought | Reply | Drawing


@dataclass(frozen=True)
class Round:
    """An interleaved answer has a round for each of its texts. Any other answer has one round."""

    actions: tuple[Action, ...]
    reads: tuple[ImageSpan, ...] = ()  # the previous round's picture, which joins `gen` first

    @property
    def drawing(self) -> Drawing | None:
        return next((each for each in self.actions if isinstance(each, Drawing)), None)


@dataclass(frozen=True)
class RequestPlan:
    request: Request  # with every default filled in
    seed: int
    branches: dict[str, tuple[Span, ...]]  # as they are before the first round
    first_round: Round
    most_rounds: int
    prompt_tokens: int
    max_tokens: int  # of each text, as far as the context allows; 0 if nothing is decoded
    trigger: int
    lora: Lora | None
    opening: tuple[int, ...] = ()  # the ids of `answer_prefix`, which the first text goes on from
    masked: bool = False
    grammar: str = ""

    @property
    def drawing(self) -> Drawing | None:
        return self.first_round.drawing

    @property
    def sde(self) -> SdeWindow | None:
        updates = self.request.noisy_updates
        return SdeWindow(updates.start, len(updates), self.request.noise_level) if updates else None

    def output_sizes(self, drawing: Drawing) -> dict[str, int]:
        """The bytes of each output that the request wants of a drawing."""
        sizes, latent = {"pixels": 3 * math.prod(drawing.size)}, 4 * drawing.noise.count
        if self.request.return_latent:
            sizes["latent"] = latent
        if sde := self.sde:
            sizes["trajectory"] = latent + sde.count * (latent + 8)
        return sizes
