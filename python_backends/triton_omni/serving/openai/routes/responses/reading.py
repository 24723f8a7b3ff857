"""Reads a request for a response."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from triton_omni.api.conversation import DroppedImage, ImagePart, TextPart, Turn
from triton_omni.api.errors import quote
from triton_omni.serving.openai.routes.responses.items import ITEM_KEYS, STATELESS, read_items
from triton_omni.serving.openai.wire import dialogue
from triton_omni.serving.openai.wire.dialogue import NO_MODERATION, NO_TOOLS
from triton_omni.serving.openai.wire.errors import invalid, unsupported
from triton_omni.serving.openai.wire.fields import OPAQUE, PICTURE_HINTS, Call, Fields, Unsupported
from triton_omni.serving.openai.wire.ignored import keys
from triton_omni.serving.openai.wire.vllm_fields import take_vllm_fields
from triton_omni.settings import Settings

_UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("previous_response_id", "conversation"), ((), STATELESS)),
    **dict.fromkeys(("n", "num_outputs_per_prompt"), ((1,), "a response has one answer")),
    "background": ((False,), "this server stores nothing, so a client must wait for its response"),
    "prompt": ((), "this server stores no prompts; send instructions and input"),
    "messages": ((), "send the turns as input"),
    "moderation": NO_MODERATION,
}
_HINTS = (
    "context_management",
    "image",
    "truncation",
    "reasoning.context",
    "reasoning.mode",
    "text.verbosity",
)
_LOGPROBS = "message.output_text.logprobs"


@dataclass(frozen=True)
class Asked:
    call: Call
    summarises: bool  # the thought goes where clients look for a summary
    instructions: str | None
    text_format: dict[str, Any]


def read(given: dict[str, Any], settings: Settings) -> Asked:
    fields = Fields(given, settings)
    fields.refuse(_UNSUPPORTED)
    for holder in "reasoning", "text":
        fields.unpack(holder, fields.take(holder, {}))
    fields.ignore(*_HINTS)
    fields.ignored.add_unread("stream_options", fields.take("stream_options"), keys())
    take_vllm_fields(fields)
    instructions = _take_input(fields)
    tool = _take_tools(fields)
    dialogue.take_modalities(fields, tool)
    dialogue.take_effort(fields, "reasoning.effort")
    summaries = [fields.take(f"reasoning.{key}") for key in ("summary", "generate_summary")]
    fields.rename("max_output_tokens", "max_tokens")
    fields.rename("max_tool_calls", "max_pictures")
    _take_include(fields)
    text_format, must_edit = _take_format(fields), tool and _take_picture_options(fields, tool)
    call = fields.finish()
    if must_edit and not any(isinstance(part, ImagePart) for part in call.parts):
        raise invalid(f"{tool}.action", f"{tool}.action is 'edit': it needs a picture in input")
    return Asked(call, any(summaries), instructions, text_format)


def guess_modality(given: dict[str, Any], settings: Settings) -> str:
    draws = _picture_tools(given.get("tools")) and given.get("tool_choice") != "none"
    return dialogue.guess_modality(given, settings, "image" if draws else "text")


def _take_input(fields: Fields) -> str | None:
    """Return the instructions."""
    given, instructions = fields.take("input"), fields.take("instructions")
    if not isinstance(instructions, str | None):
        raise invalid("instructions", f"instructions is {quote(instructions)}: must be a string")
    first = [Turn("system", "instructions", [TextPart("instructions", instructions)])] if instructions else []
    if isinstance(given, str):
        turns = [*first, Turn("user", "input", [TextPart("input", given)])]
        dialogue.take_turns(fields, "input", turns, iter)
    else:
        dialogue.take_turns(fields, "input", given, lambda items: chain(first, read_items(items)))
        fields.ignored.add_unread("input", given, ITEM_KEYS)
    return instructions


def _picture_tools(tools: object) -> list[int]:
    listed = enumerate(tools if isinstance(tools, list) else [])
    return [
        index for index, tool in listed if isinstance(tool, dict) and tool.get("type") == "image_generation"
    ]


def _take_tools(fields: Fields) -> str:
    """Return the field that asks for a picture, if any. BAGEL cannot decide, so it draws whenever it may."""
    if not isinstance(tools := fields.take("tools", []), list):
        raise invalid("tools", f"tools is {quote(tools)}: must be a list")
    usable = _picture_tools(tools)
    if len(usable) > 1:
        raise invalid("tools", "tools has image_generation more than once")
    match choice := fields.take("tool_choice", "auto"):
        case {"type": "allowed_tools", "mode": mode, "tools": allowed}:
            choice, usable = mode, usable if _picture_tools(allowed) else []
        case {"type": "image_generation"}:
            choice = "required"
    if choice not in ("auto", "none") and not (choice == "required" and usable):
        raise unsupported("tool_choice", f"{NO_TOOLS} but image_generation, if tools has it")
    if choice == "none":
        usable = []
        if fields.model.modality:
            fields.ignored.add("tool_choice")
    if len(tools) > len(usable):
        fields.ignored.add("tools")
    if not usable:
        return ""
    fields.unpack(field := f"tools[{usable[0]}]", tools[usable[0]])
    return field


def _take_picture_options(fields: Fields, tool: str) -> bool:
    """Return whether there must be a picture to edit."""
    fields.take(f"{tool}.type")
    fields.refuse({f"{tool}.background": OPAQUE})
    fields.ignore(*(f"{tool}.{hint}" for hint in (*PICTURE_HINTS, "model", "moderation")))
    fields.take_size(f"{tool}.size")
    fields.take_mask(f"{tool}.input_image_mask")
    fields.rename(f"{tool}.partial_images", "previews")
    for name in "output_format", "output_compression":
        fields.rename(f"{tool}.{name}", name)
    if (action := fields.take(f"{tool}.action", "auto")) not in ("auto", "edit", "generate"):
        raise invalid(f"{tool}.action", f"{tool}.action is {quote(action)}: must be auto, edit or generate")
    if action == "generate":  # BAGEL would edit the pictures of earlier turns
        fields.conversation = (
            DroppedImage(part.field) if isinstance(part, ImagePart) and part.history else part
            for part in fields.conversation
        )
    return bool(action == "edit")


def _take_include(fields: Fields) -> None:
    if not isinstance(include := fields.take("include", []), list):
        raise invalid("include", f"include is {quote(include)}: must be a list")
    if any(each != _LOGPROBS for each in include):
        fields.ignored.add("include")
    fields.set("top_logprobs", top := fields.take("top_logprobs"), "top_logprobs")
    if top or _LOGPROBS in include:
        fields.set("logprobs", True, "top_logprobs" if top else "include")


def _take_format(fields: Fields) -> dict[str, Any]:
    """Return the format that takes effect."""
    given = fields.take("text.format", {"type": "text"})
    fields.ignored.add_unread("text.format", given, keys("type", "schema"))
    match given:
        case {"type": "text"}:
            return {"type": "text"}
        case {"type": "json_object"}:
            fields.set("response_format", {"type": "json_object"}, "text.format")
            return {"type": "json_object"}
        case {"type": "json_schema", "schema": dict(schema)}:
            as_in_chat = {"type": "json_schema", "json_schema": {"schema": schema}}
            fields.set("response_format", as_in_chat, "text.format")
            return {"type": "json_schema", "name": str(given.get("name", ""))[:64], "schema": schema}
    allowed = "the type text or json_object, or json_schema with a schema"
    raise invalid("text.format", f"text.format is {quote(given)}: must have {allowed}")
