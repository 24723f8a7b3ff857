"""One-line messages for values that a pydantic model refuses."""

import difflib
from collections.abc import Iterable, Mapping

from pydantic import BaseModel, ValidationError

from triton_omni.errors import quote


def without_unset(values: Mapping[str, object], model: type[BaseModel]) -> dict[str, object]:
    """None counts as not given, but an unknown name stays, to be refused."""
    return {
        name: value for name, value in values.items() if value is not None or name not in model.model_fields
    }


def unknown_name(name: object, known: Iterable[str], kind: str) -> str:
    typed, known = str(name)[:100].lower(), list(known)
    containing = [candidate for candidate in known if len(typed) > 3 and typed in candidate]
    nearest = difflib.get_close_matches(typed, containing or known, n=1, cutoff=0 if containing else 0.4)
    return f"{quote(name)} is not a known {kind}" + (f"; did you mean {nearest[0]}?" if nearest else "")


def explain(error: ValidationError, model: type[BaseModel], kind: str) -> str:
    """Name the first refused field, its value and what is allowed."""
    first = error.errors(include_url=False)[0]
    field, *indices = first["loc"] or (kind,)
    if first["type"] == "extra_forbidden":
        return unknown_name(field, model.model_fields, kind)
    name = str(field) + "".join(f"[{index}]" for index in indices)
    if first["type"] == "missing":
        return f"{name} is required"
    reason = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{name} is {quote(first['input'])}: {reason}"
