"""Names a span in the cache by a hash of all that its KV depends on. A coordinator has only one model."""

import hashlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from triton_omni.api.request import Request
from triton_omni.coordinator.span_tree import ImageSpan, Span, SpanTree, TextSpan


def digest(*parts: object) -> bytes:
    """The hash is cryptographic, so that no client can make its content pass for another's."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


@dataclass(frozen=True)
class SpanKeys:
    """Spans go by their numbers in the tree."""

    keys: Mapping[int, bytes]  # a span that is not cached has none, nor has any that follows it
    parents: Sequence[int | None]
    guessable: Container[int]  # texts that would tell a stranger what another caller has written

    def usable(self, present: Container[bytes]) -> dict[int, bytes]:
        """Choose the keys that the request may use among those that are `present`.

        A hit shows in `info` and in the latency, so a guessable span counts only on the way to another.
        """
        usable: dict[int, bytes] = {}
        needed: set[int | None] = set()
        for span, key in reversed(list(self.keys.items())):
            if key in present and (span in needed or span not in self.guessable):
                usable[span] = key
                needed.add(self.parents[span])
        return dict(reversed(usable.items()))


def span_keys(
    tree: SpanTree, request: Request, source_digests: Sequence[bytes], seed_was_given: bool
) -> SpanKeys:
    def content(span: Span) -> object:
        match span:
            case TextSpan():
                return "text", span.ids
            case ImageSpan(source=int(source)) if span.noise is None or seed_was_given:
                return (
                    "image",
                    source_digests[source],
                    tuple(span.size),
                    span.from_file,
                    span.noise,
                    span.lora,
                )
        return None

    scope = request.cache_scope
    texts = {index for index, span in enumerate(tree.spans) if isinstance(span, TextSpan)}
    servers_prompt = {0} if request.think else set()
    guessable = set() if scope else texts - servers_prompt

    # A guessable span's key also covers what follows it, up to the next picture. Otherwise a right guess at
    # the text would merge with it, which shows in the cache's size. If no picture follows, it is not cached.
    contents = {index: content(span) for index, span in enumerate(tree.spans) if index not in guessable}
    for index, parent in reversed(list(enumerate(tree.parents))):
        if parent is not None and parent in guessable and contents.get(index):
            contents[parent] = digest(content(tree.spans[parent]), contents[index])

    keys: dict[int, bytes] = {}
    for index, parent in enumerate(tree.parents):
        before, own = digest(scope) if parent is None else keys.get(parent), contents.get(index)
        if before and own:
            keys[index] = digest(before, own)
    return SpanKeys(keys, tree.parents, guessable)
