"""What a JSON schema costs the client that sends it, and its neighbours."""

import secrets
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

from triton_omni.client import Client
from triton_omni.tools.bench.report import Measurement
from triton_omni.tools.bench.target import BenchTarget, at_once, best_seconds, chat, seconds

NEIGHBOURS = 3

_FIELDS = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "active": {"type": "boolean"},
}
_PERSON = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}


def _ask(client: Client, tokens: int, **keywords: Any) -> None:
    """Ask for a list that cannot end within `tokens`."""
    people = {"type": "array", "items": _PERSON, "minItems": 10 * tokens, **keywords}
    client.generate("hello", modality="text", max_tokens=tokens, structured_outputs={"json": people})


def schema(target: BenchTarget) -> Iterator[Measurement]:
    tokens = target.tokens
    with target.serve(target.settings) as client:
        plain, constrained = partial(chat, client, tokens), partial(_ask, client, tokens)

        def rates(first: partial[Any]) -> list[float]:
            """Return the first client's rate alone, its rate beside the neighbours, and their mean rate."""
            own, *others = at_once(*(partial(seconds, ask) for ask in (first, *[plain] * NEIGHBOURS)))
            return [tokens / taken for taken in (seconds(first), own, statistics.mean(others))]

        at_once(plain, constrained)  # builds the kernels, and compiles the schema
        rounds = [rates(constrained) + rates(plain) for _ in range(target.repeats)]
        new, known = best_seconds(
            target.repeats, lambda: _ask(client, 1, title=secrets.token_hex(8)), partial(_ask, client, 1)
        )
    best = [max(tries) for tries in zip(*rounds, strict=True)]
    names = "One client's rate", f"Its rate beside {NEIGHBOURS} others", "Those neighbours' rate"
    for name, value, baseline in zip(names, best[: len(names)], best[len(names) :], strict=True):
        yield Measurement(f"{name}, with a schema over without", value, baseline, "tokens/s")
    yield Measurement("A first token, with a new schema over a known one", 1000 * new, 1000 * known, "ms")
