"""A request's spans, the branches through them, and their tickets. It is a pure state machine."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from triton_omni.api.images import Size
from triton_omni.jobs.messages import Lora, Noise
from triton_omni.jobs.ticket import Prefix, Ticket


@dataclass(frozen=True)
class TextSpan:
    ids: tuple[int, ...]  # with the markers
    kind: Literal["text", "thought"] = "text"

    @property
    def tokens(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class ImageSpan:
    source: int | None  # which of the request's images it shows; None is the picture that was drawn last
    size: Size
    tokens: int
    noise: Noise | None = None  # only a VAE span has noise
    lora: Lora | None = None  # only a VAE span goes through the image expert
    from_file: bool = False  # its pixels are resized from the file's, and not from the fitted source's

    @property
    def kind(self) -> str:
        return "vae" if self.noise else "vit"


Span = TextSpan | ImageSpan


class SpanTree:
    """Spans are numbered, parents first. A span that several branches share exists, and is computed, once."""

    def __init__(self, branches: Mapping[str, Iterable[Span]]) -> None:
        self.spans: list[Span] = []
        self.parents: list[int | None] = []
        self.branches: dict[str, list[int]] = {name: [] for name in branches}
        self._numbers: dict[tuple[int | None, Span], int] = {}
        self._tickets: dict[int, Ticket] = {}
        self._started: set[int] = set()
        for name, spans in branches.items():
            for span in spans:
                self.extend(name, span)

    def extend(self, branch: str, span: Span) -> int:
        """Add a span to the end of one branch, and return its number."""
        path = self.branches[branch]
        parent = path[-1] if path else None
        number = self._numbers.setdefault((parent, span), len(self.spans))
        if number == len(self.spans):
            self.spans.append(span)
            self.parents.append(parent)
        path.append(number)
        return number

    def start_ready(self, branches: Iterable[str] = ()) -> list[int]:
        """Return each span of `branches`, or of all, once, as soon as its parent has a ticket."""
        wanted = {span for name in branches or self.branches for span in self.branches[name]}
        ready = [
            span
            for span in sorted(wanted - self._started)
            if (parent := self.parents[span]) is None or parent in self._tickets
        ]
        self._started.update(ready)
        return ready

    def publish(self, span: int, ticket: Ticket) -> None:
        """Record that a span's KV exists. A span keeps its first ticket, as its children depend on it."""
        self._started.add(span)
        self._tickets.setdefault(span, ticket)

    def prefix_of(self, span: int) -> Prefix:
        parent = self.parents[span]
        return () if parent is None else (*self.prefix_of(parent), self._tickets[parent])

    def join(self, branches: Iterable[str]) -> dict[str, Prefix] | None:
        """The only way to the tickets that denoising needs: all of those of `branches`, or None."""
        paths = {name: self.branches[name] for name in branches}
        if not all(span in self._tickets for path in paths.values() for span in path):
            return None
        return {name: tuple(self._tickets[span] for span in path) for name, path in paths.items()}

    def outline(self, cached: Container[int]) -> list[dict[str, Any]]:
        """Describe the tree for `info`, branch by branch. The two spans of a thought appear as one."""
        nodes: list[dict[str, Any]] = []
        places: dict[int | None, int | None] = {None: None}
        for number in dict.fromkeys(span for path in self.branches.values() for span in path):
            span, parent = self.spans[number], places[self.parents[number]]
            if parent is not None and nodes[parent]["kind"] == span.kind == "thought":
                nodes[parent]["tokens"] += span.tokens
                places[number] = parent
                continue
            places[number] = len(nodes)
            nodes.append(
                {
                    "kind": span.kind,
                    "tokens": span.tokens,
                    "parent": parent,
                    "stage": "dit" if isinstance(span, ImageSpan) else "ar",
                    "branches": [name for name, path in self.branches.items() if number in path],
                    "cached": number in cached,
                }
            )
        return nodes
