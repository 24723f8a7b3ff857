"""Tells a row's inputs from the fields that are passed through to its results."""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from functools import cache
from typing import Any

from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.api.request import Request


def letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


_ALIASES = {"prompt": "text_input", "prompts": "text_input", "image": "images"}
INPUTS = {letters(name): name for name in (*Request.model_fields, "images", "mask")} | _ALIASES
OTHER_PROMPTS = ("instruction", "caption", "text")  # one of these is the prompt of a row that has no other
# What other programs call our inputs. To pass such a field through would be to draw the wrong picture.
_SYNONYMS = {
    r"neg(ative)?s?(prompts?|text)?": "negative_prompt",
    r".*seeds?": "seed",
    r"(n|num|sampling|inference|denoising)?(time)?steps?": "num_inference_steps",
    r"(true|text)?(cfg|guidance)(scale)?": "cfg_text_scale",
    r"(image|img)(cfg|guidance)(scale)?": "cfg_img_scale",
    r"(flow|time)?shift": "timestep_shift",
    r"(image|img)?(size|width|height)|imageshapes?|resolution|aspectratio|w|h": "width and height",
    r"n|(n|num)(images|samples|outputs)(perprompt)?|samples|batchsize": "the flag --n",
    r"(input|init|source|src|ori|original)?(image|img)s?(path|file|url)?s?": "images",
    r"mask(image|img)?(path|file|url)?": "mask",
    r"max(new|completion|think)tokens?n?|maxlength": "max_tokens",
    r"texttemperature|dosample": "temperature",
    r"understandingoutput": "modality",
    r"system(prompt)?": "messages",
    r"(lora|adapter)s?(name|path|file)?": "lora",
    r"(lora|adapter)(weight|strength|scale|multiplier)": "lora_scale",
    r"(use|enable)?think(ing)?": "think",
    r"param(eter)?s|inputs|settings|extrabody|(gen(eration)?)?kwargs": "its keys, as fields of the row",
}
# It may be in a URL, or quoted inside a list or an object.
_PICTURE = re.compile(r"""(?i)\.(png|jpe?g|webp|bmp|tiff?|gif|heic|avif)(\?\w|['"][,\]}]|$)|data:image/""")
_NAMES_AN_OUTPUT = re.compile(r"(file)?name|file|key|(out|save|target|gt|groundtruth).*|.+id")


def split_fields(row: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the inputs by our names, and the other fields by their own."""
    inputs = without_repeats((ours, value) for name, value in row.items() if (ours := _input(name)))
    others = {name: value for name, value in row.items() if not _input(name)}
    prompts = [name for name in others if letters(name) in OTHER_PROMPTS]
    has_rival = any(re.search("prompt(?!id)", letters(name)) or _meant(name) for name in others)
    if "text_input" not in inputs and len(prompts) == 1 and not has_rival:
        inputs["text_input"] = others.pop(prompts[0])
    for name in others:
        if (meant := _meant(name)) and not (meant == "text_input" and meant in inputs):
            raise InvalidArgument(f"{quote(name)} is not a known input; did you mean {meant}?")
    if inputs.get("text_input") is None:
        advice = f"; if one of {quote(list(others), 200)} holds it, name that field prompt" if others else ""
        raise InvalidArgument(f"text_input is required{advice}")
    return {name: value for name, value in inputs.items() if value is not None}, others


def check_for_sources(others: Mapping[str, Any]) -> None:
    """Refuse a row without sources that seems to name one, as ImgEdit's do in `id`."""
    for name, value in others.items():
        if _PICTURE.search(str(value)) and not _NAMES_AN_OUTPUT.fullmatch(letters(name)):
            raise InvalidArgument(f"{quote(name)} names a picture, {quote(value)}; did you mean images?")


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, of which `dict` would silently keep the last value."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise InvalidArgument(f"it sets {quote(name)} more than once")
        values[name] = value
    return values


@cache
def _input(name: str) -> str | None:
    return INPUTS.get(letters(name))


@cache
def _meant(name: str) -> str | None:
    typed = letters(name[:100].partition("(")[0])  # as in "Width (px)"
    if typed in INPUTS or typed.endswith("id"):
        return INPUTS.get(typed)
    for pattern, meant in _SYNONYMS.items():
        if re.fullmatch(pattern, typed):
            return meant
    likeness, nearest = max((SequenceMatcher(None, typed, known).ratio(), known) for known in INPUTS)
    # A typo keeps the first letter and about the length. `task` is no `mask`, nor `weight` a `height`.
    is_typo = likeness >= 0.75 and typed[0] == nearest[0] and abs(len(typed) - len(nearest)) <= 1
    return INPUTS[nearest] if is_typo or likeness >= 0.88 else None
