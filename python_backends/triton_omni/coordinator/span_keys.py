"""A span's name in the cache: a hash of all that its KV depends on. The model is the coordinator's one."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass

import msgspec

from triton_omni.coordinator.plan import ImageSpan, RequestPlan, Span, TextSpan


def digest(*parts: object) -> bytes:
    """Cryptographic, so that no client can make its content pass for another's."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


@dataclass(frozen=True)
class SpanKeys:
    """Spans go by their index in the plan, in which parents come first."""

    keys: Sequence[bytes | None]  # None for a span that is not cached, and for all that come after it
    parents: Sequence[int | None]
    guessable: Container[int]  # texts that would tell a stranger what another caller has written

    def usable(self, present: Container[bytes]) -> dict[int, bytes]:
        """Those that the request may take of the keys that are `present`.

        A hit shows in `info` and in the latency, so a guessable span counts only on the way to another.
        """
        usable: dict[int, bytes] = {}
        needed: set[int | None] = set()
        for span, key in reversed(list(enumerate(self.keys))):
            if key and key in present and (span in needed or span not in self.guessable):
                usable[span] = key
                needed.add(self.parents[span])
        return dict(reversed(usable.items()))


def span_keys(plan: RequestPlan, source_digests: Sequence[bytes], seed_was_given: bool) -> SpanKeys:
    def content(span: Span) -> object:
        match span:
            case TextSpan():
                return "text", span.ids
            case ImageSpan() if span.noise is None or seed_was_given:
                return "image", source_digests[span.source], tuple(span.size), span.noise, plan.lora_of(span)
        return None

    scope = plan.request.cache_scope
    texts = {index for index, span in enumerate(plan.spans) if isinstance(span, TextSpan)}
    servers_prompt = {0} if plan.request.think else set()
    guessable = set() if scope else texts - servers_prompt

    # A guessable span is keyed by what follows it up to a picture too, or a guess at the text alone would be
    # merged with it, and show in the cache's size. If no picture follows, nobody could take it.
    contents = {index: content(span) for index, span in enumerate(plan.spans) if index not in guessable}
    for index, parent in reversed(list(enumerate(plan.parents))):
        if parent is not None and parent in guessable and contents.get(index):
            contents[parent] = digest(content(plan.spans[parent]), contents[index])

    keys: list[bytes | None] = []
    for index, parent in enumerate(plan.parents):
        before, own = digest(scope) if parent is None else keys[parent], contents.get(index)
        keys.append(digest(before, own) if before and own else None)
    return SpanKeys(keys, plan.parents, guessable)
