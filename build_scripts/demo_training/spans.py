"""Training examples as trees of spans, so that a shared beginning is computed once."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class TextSpan:
    parent: "Span | None"
    ids: tuple[int, ...]  # with the two markers
    predicted: bool = False


@dataclass(frozen=True, eq=False)
class VitSpan:
    parent: "Span | None"
    pixels: Tensor  # [3, height, width]


@dataclass(frozen=True, eq=False)
class LatentSpan:
    parent: "Span | None"
    latent: Tensor  # [channels, height, width], without noise
    time: float = 0.0  # A source is at time 0. A later time makes the span a target.
    error: Tensor | None = None  # It is added to a target's noise, so the model learns to remove it too.


Span = TextSpan | VitSpan | LatentSpan


def lineage(span: Span | None) -> list[Span]:
    """Return the spans that `span` attends to, from the first to itself."""
    return [] if span is None else [*lineage(span.parent), span]


def first_position(span: Span) -> int:
    return sum(len(earlier.ids) if isinstance(earlier, TextSpan) else 1 for earlier in lineage(span.parent))
