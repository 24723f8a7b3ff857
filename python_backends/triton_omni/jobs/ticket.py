"""Proof that a write finished. Only a store can make a blob, and a ticket can only be made from a blob."""

from msgspec import Struct
from msgspec.structs import replace

from triton_omni.api.errors import StageFailed, quote


class Blob(Struct, frozen=True):
    key: str  # a secret: whoever has it can read the bytes
    size: int
    checksum: str


class Layout(Struct, frozen=True):
    """What a span's bytes mean. The checksum covers it, so it cannot be changed or moved to other bytes."""

    model: str  # the weights' fingerprint and the dtype
    parent: str | None  # the checksum of the span before it
    first_slot: int
    tokens: int
    next_position: int


class Ticket(Struct, frozen=True):
    blob: Blob
    layout: Layout
    dropped: int = 0  # tokens at the end of a text span that the reader leaves out

    @property
    def tokens(self) -> int:
        return self.layout.tokens - self.dropped

    def trimmed(self, tokens: int) -> "Ticket":
        return replace(self, dropped=self.layout.tokens - tokens)


Prefix = tuple[Ticket, ...]


def slot_count(prefix: Prefix) -> int:
    return sum(ticket.tokens for ticket in prefix)


def next_position(prefix: Prefix) -> int:
    return prefix[-1].layout.next_position - prefix[-1].dropped if prefix else 0


def layout_after(prefix: Prefix, model: str, tokens: int, positions: int) -> Layout:
    """The layout of a span that follows `prefix`. An image takes one position, a text one a token."""
    parent = prefix[-1].blob.checksum if prefix else None
    return Layout(model, parent, slot_count(prefix), tokens, next_position(prefix) + positions)


def check_prefix(prefix: Prefix, model: str) -> None:
    """Refuse tickets that are not one unbroken path, from the root, of spans computed by `model`."""
    for index, ticket in enumerate(prefix):
        layout, expected = ticket.layout, layout_after(prefix[:index], model, 0, 0)
        if layout.model != model:
            raise StageFailed(f"foreign KV: span {index} is from {quote(layout.model)}, not {model!r}")
        if (layout.parent, layout.first_slot) != (expected.parent, expected.first_slot):
            raise StageFailed(f"foreign KV: span {index} was computed after another prefix")
        if not 0 <= ticket.dropped < layout.tokens:
            raise StageFailed(f"malformed KV ticket: span {index} drops {ticket.dropped} of {layout.tokens}")
