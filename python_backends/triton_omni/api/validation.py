"""One-line messages for values that a pydantic model refuses."""

import difflib
from collections.abc import Iterable, Mapping

from pydantic import BaseModel, ValidationError

from triton_omni.api.errors import quote

# Other programs use these names for our inputs. By spelling alone, `prompt` would suggest `negative_prompt`.
_SYNONYMS = {
    "prompt": "text_input",
    "steps": "num_inference_steps",
    "cfg_scale": "cfg_text_scale",
    "guidance_scale": "cfg_text_scale",
}


def without_unset(values: Mapping[str, object], model: type[BaseModel]) -> dict[str, object]:
    """Drop the fields that are None. An unknown name is kept, so that the model refuses it."""
    return {
        name: value for name, value in values.items() if value is not None or name not in model.model_fields
    }


def unknown_name(name: object, known: Iterable[str], kind: str) -> str:
    ours = {_letters(candidate): candidate for candidate in known}
    meanings = {
        _letters(other): meant for other, meant in _SYNONYMS.items() if _letters(meant) in ours
    } | ours
    nearest = difflib.get_close_matches(_letters(str(name)[:100]), meanings, n=1, cutoff=0.75)
    advice = f"; did you mean {meanings[nearest[0]]}?" if nearest else ""
    return f"{quote(name)} is not a known {kind}{advice}"


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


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
