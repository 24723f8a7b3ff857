"""`/v1/chat/completions`."""

import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from triton_omni.api.conversation import parse_turns, parts_of, split_off_prompt
from triton_omni.api.errors import RequestError, quote
from triton_omni.api.result import Result, Update, content_part, data_url
from triton_omni.serving.openai.backend import Events
from triton_omni.serving.openai.routes.replies import extras
from triton_omni.serving.openai.wire.errors import ApiError, invalid, translate, unsupported
from triton_omni.serving.openai.wire.fields import PICTURE_HINTS, Call, Fields, Unsupported, flattened
from triton_omni.serving.openai.wire.models import find_model
from triton_omni.serving.openai.wire.thoughts import ThoughtSplitter
from triton_omni.serving.openai.wire.vllm_fields import take_vllm_fields
from triton_omni.settings import Settings

_NO_TOOLS = "BAGEL calls no tools"
_UNSUPPORTED: Unsupported = {
    "web_search_options": ((), _NO_TOOLS),
    "audio": ((), "BAGEL answers with text or a picture"),
    "moderation": ((), "this server filters nothing"),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_VLLM_OMNI_WRAPPERS = (
    re.compile(
        r"<\|im_start\|>user\n(?:<\|image_pad\|>\n)?(.*)<\|im_end\|>\n<\|im_start\|>assistant\n", re.DOTALL
    ),
    re.compile(r"<\|im_start\|>(.*)<\|im_end\|>", re.DOTALL),
)
_PREFERS_MINIMAL = re.compile(r'(?:^|,)\s*return\s*=\s*"?minimal"?\s*(?:[,;]|$)', re.IGNORECASE)  # RFC 7240


@dataclass(frozen=True)
class Chat:
    call: Call
    streams_usage: bool
    minimal: bool  # a streamed picture is not repeated in `images`


def read(given: dict[str, Any], settings: Settings, prefer: str = "") -> Chat:
    """`prefer` is the request's header of that name."""
    fields = Fields(given, settings)
    fields.refuse(_UNSUPPORTED)
    fields.ignore("verbosity", *PICTURE_HINTS)
    take_vllm_fields(fields)
    _take_tools(fields)
    _take_messages(fields)
    _take_modalities(fields)
    fields.rename("max_completion_tokens", "max_tokens")
    if (effort := fields.take("reasoning_effort")) is not None:
        if effort not in _EFFORTS:
            allowed = ", ".join(_EFFORTS)
            raise invalid(
                "reasoning_effort", f"reasoning_effort is {quote(effort)}: must be one of {allowed}"
            )
        fields.set("think", effort != "none", "reasoning_effort")

    if not isinstance(options := fields.take("stream_options", {}), dict):
        raise invalid("stream_options", f"stream_options is {quote(options)}: must be a JSON object")
    return Chat(fields.finish(), options.get("include_usage") is True, bool(_PREFERS_MINIMAL.search(prefer)))


def guess_modality(given: dict[str, Any], settings: Settings) -> str:
    """Guess the modality of a request that `read` may refuse, so that the refusal can be counted."""
    with suppress(ApiError):
        given = flattened(given)
    modalities = given.get("modalities")
    named = [given.get("modality"), *(modalities if isinstance(modalities, list) else [modalities])]
    with suppress(ApiError):
        named.append(find_model(given.get("model"), settings).modality)
    return next((modality for modality in ("interleaved", "image") if modality in named), "text")


def _take_tools(fields: Fields) -> None:
    """Chat pages offer tools unasked, and an answer that calls none is a valid one."""
    fields.ignore("tools", "functions")
    for name in ("tool_choice", "function_call"):
        match fields.take(name, "none"):
            case "none" | "auto" | {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}:
                pass
            case _:
                raise unsupported(name, f"{_NO_TOOLS}, so it can only be auto or none")


def _take_messages(fields: Fields) -> None:
    turns = fields.take("messages")
    if not isinstance(turns, list) or not turns:
        raise invalid("messages", "messages must be a list of at least one turn")
    for index, turn in enumerate(turns):
        if isinstance(turn, dict) and (
            turn.get("role") in ("tool", "function") or turn.get("tool_calls") or turn.get("function_call")
        ):
            raise unsupported(f"messages[{index}]", f"it is a tool call or its result, and {_NO_TOOLS}")
    last = f"messages[{len(turns) - 1}]"
    try:
        *earlier, final = parse_turns(turns)
        if final.role != "user":
            raise invalid(
                f"{last}.role", f"{last}.role is {quote(final.role)}: the last turn must be the user's"
            )
        before_prompt, prompt = split_off_prompt(parts_of([final], len(earlier), history=False))
    except RequestError as error:
        raise translate(error, {}) from None
    fields.conversation = chain(parts_of(earlier), before_prompt)
    fields.set("text_input", _unwrapped(prompt), last)


def _unwrapped(prompt: str) -> str:
    """vLLM-Omni's BAGEL clients wrap a prompt in markers. We add our own, so theirs would be words."""
    for wrapper in _VLLM_OMNI_WRAPPERS:
        if (match := wrapper.fullmatch(prompt)) and "<|" not in match[1]:
            return match[1]
    return prompt


def _take_modalities(fields: Fields) -> None:
    modality = fields.take("modality")
    with_pictures = "interleaved" if "interleaved" in (modality, fields.model.modality) else "image"
    if fields.model.modality:
        fields.set("modality", with_pictures, "model")
    if (modalities := fields.take("modalities")) is not None:
        if not (
            isinstance(modalities, list) and modalities and all(m in ("text", "image") for m in modalities)
        ):
            raise invalid("modalities", f"modalities is {quote(modalities)}: must list text, image or both")
        fields.set("modality", with_pictures if "image" in modalities else "text", "modalities")
    fields.set("modality", modality, "modality")
    if not fields.is_set("modality"):
        fields.set("modality", "text", "modality")


def reply(call: Call, results: list[Result]) -> dict[str, Any]:
    choices: list[dict[str, Any]] = []
    for index, result in enumerate(results):
        if call.request.interleaves:
            said = _content(call, result.contents)
        else:
            said = _content(call, result.files) | ThoughtSplitter(call.request).add(result.text, final=True)
        message = {"role": "assistant", "content": "", **said}
        ending = {"finish_reason": result.info["finish_reason"], **extras(call, result)}
        choices.append({"index": index, "message": message, "logprobs": None, **ending})
    if call.names.get("n") == "num_outputs_per_prompt" and call.request.modality == "image":
        del choices[1:]  # vLLM-Omni's clients look for all their pictures in the first
        choices[0]["message"].update(_content(call, [result.image_bytes for result in results]))
    header = _header(call, "chat.completion")
    return {**header, "choices": choices, "usage": _usage(results), "info": results[0].info}


async def chunks(chat: Chat, events: Events) -> AsyncIterator[dict[str, Any]]:
    call, results = chat.call, []
    header = _header(call, "chat.completion.chunk") | ({"usage": None} if chat.streams_usage else {})
    splitters: dict[int, ThoughtSplitter] = {}

    def chunk(index: int, delta: dict[str, Any], ending: str | None = None, **more: Any) -> dict[str, Any]:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": ending}
        return {**header, "choices": [choice], "modality": "text", **more}

    def picture(index: int, file: bytes, part: int) -> dict[str, Any]:
        delta = _content(call, [file], first_picture=part // 2)
        if chat.minimal:  # Open WebUI would show both forms, and it keeps only the Markdown as history
            delta.pop("images", None)
        return chunk(index, delta, modality="image", part=part)

    async for index, event in events:
        if index not in splitters:
            splitters[index] = ThoughtSplitter(call.request)
            yield chunk(index, {"role": "assistant"})
        if isinstance(event, Update):
            if delta := splitters[index].add(event.text):
                yield chunk(index, delta, part=event.part)
            if event.event == "image":
                yield picture(index, event.image_bytes, event.part)
            elif news := _news(call, event):
                yield chunk(index, {}, part=event.part, **news)
            continue
        results.append(event)
        if delta := splitters[index].add("", final=True):
            yield chunk(index, delta, part=0)
        if call.request.modality == "image":
            yield picture(index, event.image_bytes, len(event.contents) - 1)
        yield chunk(index, {}, event.info["finish_reason"], **extras(call, event))
    if chat.streams_usage:
        yield {**header, "choices": [], "usage": _usage(results)}


def _header(call: Call, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{call.id}", "object": kind, "created": int(time.time()), "model": call.model.id}


def _news(call: Call, update: Update) -> dict[str, Any]:
    match update.event:
        case "queued" if update.position:
            return {"queue": {"position": update.position}}
        case "step":
            return {"progress": {"step": update.step, "steps": update.steps}}
        case "preview":
            url = data_url(update.image_bytes, call.request.output_format)
            return {"preview": {"index": update.index, "url": url}}
    return {}


def _content(call: Call, parts: Sequence[str | bytes], first_picture: int = 0) -> dict[str, Any]:
    """vLLM-Omni's clients expect a list of parts as `content`. LiteLLM and chat pages need a string."""
    listed = [content_part(part, call.request.output_format) for part in parts]
    # OpenAI's SDK silently drops a list that follows a string in a stream.
    if not (call.model.modality or (call.streams and call.request.interleaves)):
        return {"content": listed} if listed else {}
    pictures = [each for each in listed if "image_url" in each]
    # Each picture of an interleaved answer brings its own blank lines, so that a stream adds up to the whole.
    around, between = ("\n\n", "") if call.request.interleaves else ("", "\n\n")
    markdown = (
        each["text"] if "text" in each else f"{around}![image]({each['image_url']['url']}){around}"
        for each in listed
    )
    return {
        "content": between.join(markdown),
        "images": [{**each, "index": index} for index, each in enumerate(pictures, first_picture)],
    }


def _usage(results: list[Result]) -> dict[str, int]:
    prompt = results[0].info["usage"]["prompt_tokens"]
    completion = sum(result.info["usage"]["completion_tokens"] for result in results)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
