"""The inputs that are JSON objects. Triton carries them as text, and Python callers may pass a dict."""

import json
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec
from pydantic import BeforeValidator

MOST_BIASES = 1024
_LARGEST_BIAS = 100.0
_LARGEST_BYTES = 1 << 17


class Constraint(NamedTuple):
    """What an answer must match: a JSON schema, a regular expression, or one of a list of strings."""

    kind: Literal["json", "regex", "choice"]
    value: Any


_ANY_OBJECT = Constraint("json", {"type": "object"})


def json_text(read: Callable[[str], object]) -> BeforeValidator:
    """Turn a value into JSON text that `read` accepts. An empty text or object asks for nothing."""

    def validate(given: object) -> str:
        try:
            text = given.removeprefix("\ufeff").strip() if isinstance(given, str) else json.dumps(given)
        except (TypeError, RecursionError):
            raise ValueError("must be a JSON object") from None
        if len(text) > _LARGEST_BYTES:
            raise ValueError(f"must be at most {_LARGEST_BYTES} bytes of JSON")
        return text if read(text) else ""

    return BeforeValidator(validate)


def read_logit_bias(text: str) -> dict[int, float]:
    """Return each token's bias, clamped as vLLM does."""
    given = _object(text)
    if len(given) > MOST_BIASES:
        raise ValueError(f"must have at most {MOST_BIASES} tokens")
    if not all(
        re.fullmatch(r"0|[1-9][0-9]{0,9}", id) and type(by) in (int, float) for id, by in given.items()
    ):
        raise ValueError('must map token ids to numbers, as in {"42": -100}')
    return {int(id): float(max(-_LARGEST_BIAS, min(by, _LARGEST_BIAS))) for id, by in given.items()}


def read_response_format(text: str) -> Constraint | None:
    given = _object(text)
    match given:
        case {"type": "text", **others} if not others:
            return None
        case {"type": "json_object", **others} if not others:
            return _ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}, **others} if not others:
            return Constraint("json", schema)
    if given:
        raise ValueError(
            "must have only the type text or json_object, or json_schema with json_schema.schema"
        )
    return None


def read_structured_outputs(text: str) -> Constraint | None:
    match [*_object(text).items()]:
        case []:
            return None
        case [("json", dict(schema))]:
            return Constraint("json", schema)
        case [("json", str(schema))]:
            return Constraint("json", _object(schema))
        case [("json_object", True)]:
            return _ANY_OBJECT
        case [("regex", str(pattern))]:
            return Constraint("regex", pattern)
        case [("choice", [_, *_] as choices)] if all(isinstance(choice, str) for choice in choices):
            return Constraint("choice", choices)
    raise ValueError("must have exactly one of json (a schema), regex, and choice (a list of strings)")


def _object(text: str) -> dict[str, Any]:
    """Decode an object, and leave out its keys that are null."""
    try:
        given = msgspec.json.decode(text or "{}", type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"must be a JSON object ({error})") from None
    return {key: value for key, value in given.items() if value is not None}
