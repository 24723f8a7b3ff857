"""What chats and responses share: how turns become inputs, and what the answer is made of."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

from triton_omni.api.conversation import Part, TextPart, Turn, parts_of, split_off_prompt
from triton_omni.api.errors import RequestError, quote
from triton_omni.jobs.intake import check_limit
from triton_omni.serving.openai.wire.errors import ApiError, invalid, translate
from triton_omni.serving.openai.wire.fields import Fields, flattened
from triton_omni.serving.openai.wire.models import find_model
from triton_omni.settings import Settings

NO_TOOLS = "BAGEL calls no tools"
NO_MODERATION = (), "this server filters nothing"

_TURN_BYTES = 16  # the least that a turn counts for, so that a million are refused before any is read
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_VLLM_OMNI_WRAPPERS = (
    re.compile(
        r"<\|im_start\|>user\n(?:<\|image_pad\|>\n)?(.*)<\|im_end\|>\n<\|im_start\|>assistant\n", re.DOTALL
    ),
    re.compile(r"<\|im_start\|>(.*)<\|im_end\|>", re.DOTALL),
)


def take_turns(
    fields: Fields, field: str, given: object, read: Callable[[list[Any]], Iterable[Turn]]
) -> bool:
    """Return whether the answer goes on from an assistant's turn.

    Guidance follows the prompt, so instructions that come after the user's last turn are read before it.
    """
    fields.names["messages"] = field
    try:
        listed = given if isinstance(given, list) else []
        check_limit(
            field, _TURN_BYTES * len(listed), "bytes of text or more", fields.settings, "max_text_bytes"
        )
        if not listed or not (earlier := list(read(listed))):
            raise invalid(field, f"{field} must be a list of at least one turn")
        answer, instructions = _pop_last(earlier, "assistant"), _pop_last(earlier, "system", "developer")
        asks = earlier if earlier and earlier[-1].role != "assistant" else instructions
        asking = [asks.pop()] if asks else []
        # An answer's own pictures stay after what it answers, which is then history too.
        answered, prefix = split_off_prompt(filter(_says_something, parts_of(answer)))
        last, prompt = split_off_prompt(chain(parts_of(asking, history=bool(answered)), answered))
    except RequestError as error:
        raise translate(error, {}) from None
    fields.conversation = chain(parts_of(earlier + instructions), last)
    fields.set("text_input", _unwrapped(prompt), asking[0].field if asking else field)
    if prefix:
        fields.set("answer_prefix", prefix, answer[-1].field)
    return bool(answer)


def _pop_last(turns: list[Turn], *roles: str) -> list[Turn]:
    last = []
    while turns and turns[-1].role in roles:
        last.append(turns.pop())
    return last[::-1]


def _says_something(part: Part) -> bool:
    return not isinstance(part, TextPart) or bool(part.text)


def _unwrapped(prompt: str) -> str:
    """vLLM-Omni's BAGEL clients wrap a prompt in markers. We add our own, so theirs would be words."""
    for wrapper in _VLLM_OMNI_WRAPPERS:
        if (match := wrapper.fullmatch(prompt)) and "<|" not in match[1]:
            return match[1]
    return prompt


def take_effort(fields: Fields, field: str) -> None:
    if (effort := fields.take(field)) is not None:
        if effort not in _EFFORTS:
            raise invalid(field, f"{field} is {quote(effort)}: must be one of {', '.join(_EFFORTS)}")
        fields.set("think", effort != "none", field)


def take_modalities(fields: Fields, drawing_field: str = "") -> None:
    """`drawing_field` is a field of the route's own that has asked for pictures."""
    modality = fields.take("modality")
    with_pictures = "interleaved" if "interleaved" in (modality, fields.model.modality) else "image"
    if fields.model.modality or drawing_field:
        fields.set("modality", with_pictures, "model" if fields.model.modality else drawing_field)
    if (modalities := fields.take("modalities")) is not None:
        if not (
            isinstance(modalities, list) and modalities and all(m in ("text", "image") for m in modalities)
        ):
            raise invalid("modalities", f"modalities is {quote(modalities)}: must list text, image or both")
        fields.set("modality", with_pictures if "image" in modalities else "text", "modalities")
    fields.set("modality", modality, "modality")
    if not fields.is_set("modality"):
        fields.set("modality", "text", "modality")


def guess_modality(given: dict[str, Any], settings: Settings, usual: str = "text") -> str:
    """Guess the modality of a request that may be refused, so that the refusal can be counted."""
    with suppress(ApiError):
        given = flattened(given)
    modalities = given.get("modalities")
    named = [given.get("modality"), *(modalities if isinstance(modalities, list) else [modalities])]
    with suppress(ApiError):
        named.append(find_model(given.get("model"), settings).modality)
    return next((modality for modality in ("interleaved", "image") if modality in named), usual)
