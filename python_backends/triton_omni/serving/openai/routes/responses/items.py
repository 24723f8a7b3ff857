"""Reads the items of `input` as turns."""

from collections.abc import Iterator
from typing import Any

from triton_omni.api.conversation import (
    THOUGHT_TYPES,
    ImagePart,
    Part,
    TextPart,
    Turn,
    call_as_text,
    split_markdown,
)
from triton_omni.api.errors import quote
from triton_omni.serving.openai.wire.errors import invalid, unsupported
from triton_omni.serving.openai.wire.fields import picture_file
from triton_omni.serving.openai.wire.ignored import keys

STATELESS = "this server stores nothing; send the earlier items themselves in input"

_PART_KEYS = keys("type", "text", "refusal", "image_url", "file_id")
ITEM_KEYS = keys(
    "type", "role", "name", "arguments", "input", "result", content=_PART_KEYS, output=_PART_KEYS
)


def read_items(items: list[Any]) -> Iterator[Turn]:
    for index, item in enumerate(items):
        field = f"input[{index}]"
        if not isinstance(item, dict):
            raise invalid(field, f"{field} is {quote(item)}: must be a JSON object")
        match kind := item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"):
            case "message":
                yield _read_message(item, field)
            case "reasoning":
                pass
            case "image_generation_call" if item.get("result"):
                name = f"{field}.result"
                yield Turn("assistant", field, [ImagePart(name, picture_file(item["result"], name))])
            case "function_call" | "custom_tool_call":
                arguments = _text(item, "arguments" if kind == "function_call" else "input", field)
                yield Turn("assistant", field, [call_as_text(field, _text(item, "name", field), arguments)])
            case "function_call_output" | "custom_tool_call_output":
                yield Turn("tool", field, _read_content(item.get("output"), f"{field}.output"))
            case "item_reference" | "image_generation_call":
                raise unsupported(f"{field}.id", f"{kind} names a stored item, but {STATELESS}")
            case _:
                raise unsupported(f"{field}.type", f"BAGEL cannot read an item of the type {quote(kind)}")


def _read_message(item: dict[str, Any], field: str) -> Turn:
    if (role := item.get("role")) not in ("system", "developer", "user", "assistant"):
        allowed = "system, developer, user or assistant"
        raise invalid(f"{field}.role", f"{field}.role is {quote(role)}: must be {allowed}")
    parts = _read_content(item.get("content"), f"{field}.content")
    if role == "assistant":
        parts = (part for whole in parts for part in split_markdown(whole))
    return Turn(role, field, parts)


def _read_content(content: object, field: str) -> Iterator[Part]:
    if isinstance(content, str):
        yield TextPart(field, content)
        return
    if not isinstance(content, list):
        raise invalid(field, f"{field} is {quote(content)}: must be a string or a list of parts")
    for place, part in enumerate(content):
        name = f"{field}[{place}]"
        match kind := part.get("type") if isinstance(part, dict) else None:
            case "input_text" | "output_text" | "refusal":
                yield TextPart(name, _text(part, "refusal" if kind == "refusal" else "text", name))
            case "input_image":
                yield ImagePart(name, picture_file(part, name))
            case _ if kind not in THOUGHT_TYPES:
                raise unsupported(f"{name}.type", f"give input_text or input_image, not {quote(kind)}")


def _text(holder: dict[str, Any], key: str, field: str) -> str:
    if not isinstance(text := holder.get(key), str):
        raise invalid(f"{field}.{key}", f"{field}.{key} is {quote(text)}: must be a string")
    return text
