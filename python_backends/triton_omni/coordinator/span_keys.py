"""A span's name in the cache: a hash of all that its KV depends on. The model is the coordinator's one."""

import hashlib
from collections.abc import Sequence

import msgspec

from triton_omni.coordinator.plan import ImageSpan, RequestPlan, Span, TextSpan


def digest(*parts: object) -> bytes:
    """Cryptographic, so that no client can make its content pass for another's."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


def span_keys(plan: RequestPlan, source_digests: Sequence[bytes], seed_was_given: bool) -> list[bytes | None]:
    """None for a span that no later request would ask for, and for all that come after it."""

    def content(span: Span) -> object:
        match span:
            case TextSpan():
                return "text", span.ids
            case ImageSpan() if span.noise is None or seed_was_given:
                return "image", source_digests[span.source], tuple(span.size), span.noise, plan.lora_of(span)
        return None

    root = digest(plan.request.cache_salt)
    keys: list[bytes | None] = []
    for span, parent in zip(plan.spans, plan.parents, strict=True):
        before, own = root if parent is None else keys[parent], content(span)
        keys.append(digest(before, own) if before and own else None)
    return keys
