"""`/v1/chat/completions`."""

import base64
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from triton_omni.api.conversation import parse_turns, parts_of, split_off_prompt
from triton_omni.api.errors import RequestError, quote
from triton_omni.api.result import Result, Update
from triton_omni.serving.openai.backend import Events
from triton_omni.serving.openai.routes.replies import extras
from triton_omni.serving.openai.wire.errors import ApiError, invalid, translate, unsupported
from triton_omni.serving.openai.wire.fields import (
    PICTURE_HINTS,
    PLAIN_SAMPLING,
    Call,
    Fields,
    Unsupported,
    flattened,
)
from triton_omni.serving.openai.wire.models import find_model
from triton_omni.serving.openai.wire.thoughts import ThoughtSplitter
from triton_omni.serving.openai.wire.vllm_fields import take_vllm_fields
from triton_omni.settings import Settings

_NO_TOOLS = "BAGEL calls no tools"
_NO_LOGPROBS = "the server returns no probabilities"
_UNSUPPORTED: Unsupported = {
    "web_search_options": ((), _NO_TOOLS),
    "audio": ((), "BAGEL answers with text or a picture"),
    "response_format": (({"type": "text"},), "decoding is not constrained"),
    "frequency_penalty": ((0,), PLAIN_SAMPLING),
    "presence_penalty": ((0,), PLAIN_SAMPLING),
    "logit_bias": (({},), PLAIN_SAMPLING),
    "logprobs": ((False,), _NO_LOGPROBS),
    "top_logprobs": ((0,), _NO_LOGPROBS),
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


def asks_for_picture(given: dict[str, Any], settings: Settings) -> bool:
    """Guess the modality of a request that `read` may refuse, so that the refusal can be counted."""
    with suppress(ApiError):
        given = flattened(given)
    with suppress(ApiError):
        if find_model(given.get("model"), settings).draws:
            return True
    modalities = given.get("modalities")
    return "image" in (given.get("modality"), *(modalities if isinstance(modalities, list) else [modalities]))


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
        before_prompt, prompt = split_off_prompt(parts_of([final], len(earlier)))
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
    if fields.model.draws:
        fields.set("modality", "image", "model")
    if (modalities := fields.take("modalities")) is not None:
        if not (
            isinstance(modalities, list) and modalities and all(m in ("text", "image") for m in modalities)
        ):
            raise invalid("modalities", f"modalities is {quote(modalities)}: must list text, image or both")
        fields.set("modality", "image" if "image" in modalities else "text", "modalities")
    fields.rename("modality", "modality")
    if not fields.is_set("modality"):
        fields.set("modality", "text", "modality")


def reply(call: Call, results: list[Result]) -> dict[str, Any]:
    choices: list[dict[str, Any]] = []
    for index, result in enumerate(results):
        words = ThoughtSplitter(call.request).add(result.text, final=True)
        message = {"role": "assistant", "content": "", **_pictures(call, [result]), **words}
        ending = {"finish_reason": result.info["finish_reason"], **extras(call, result)}
        choices.append({"index": index, "message": message, "logprobs": None, **ending})
    if call.names.get("n") == "num_outputs_per_prompt" and call.request.modality == "image":
        del choices[1:]  # vLLM-Omni's clients look for all their pictures in the first
        choices[0]["message"].update(_pictures(call, results))
    header = _header(call, "chat.completion")
    return {**header, "choices": choices, "usage": _usage(results), "info": results[0].info}


async def chunks(chat: Chat, events: Events) -> AsyncIterator[dict[str, Any]]:
    call, results = chat.call, []
    header = _header(call, "chat.completion.chunk") | ({"usage": None} if chat.streams_usage else {})
    splitters: dict[int, ThoughtSplitter] = {}

    def chunk(index: int, delta: dict[str, Any], ending: str | None = None, **more: Any) -> dict[str, Any]:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": ending}
        return {**header, "choices": [choice], "modality": "text", **more}

    async for index, event in events:
        if index not in splitters:
            splitters[index] = ThoughtSplitter(call.request)
            yield chunk(index, {"role": "assistant"})
        if isinstance(event, Update):
            if delta := splitters[index].add(event.text):
                yield chunk(index, delta)
            if event.event == "queued" and event.position:
                yield chunk(index, {}, queue={"position": event.position})
            if event.event == "step":
                yield chunk(index, {}, progress={"step": event.step, "steps": event.steps})
            if event.event == "preview":
                yield chunk(index, {}, preview={"index": event.index, "url": _url(call, event.image_bytes)})
            continue
        results.append(event)
        if delta := splitters[index].add("", final=True):
            yield chunk(index, delta)
        if delta := _pictures(call, [event]):
            if chat.minimal:  # Open WebUI would show both forms, and it keeps only the Markdown as history
                delta.pop("images", None)
            yield chunk(index, delta, modality="image")
        yield chunk(index, {}, event.info["finish_reason"], **extras(call, event))
    if chat.streams_usage:
        yield {**header, "choices": [], "usage": _usage(results)}


def _header(call: Call, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{call.id}", "object": kind, "created": int(time.time()), "model": call.model.id}


def _pictures(call: Call, results: list[Result]) -> dict[str, Any]:
    """vLLM-Omni's clients expect a list of parts as `content`. LiteLLM and chat pages need a string."""
    urls = [_url(call, result.image_bytes) for result in results if result.image_bytes]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    if not call.model.draws:
        return {"content": parts} if parts else {}
    return {
        "content": "\n\n".join(f"![image]({url})" for url in urls),
        "images": [{**part, "index": index} for index, part in enumerate(parts)],
    }


def _url(call: Call, file: bytes) -> str:
    return f"data:image/{call.request.output_format};base64,{base64.b64encode(file).decode()}"


def _usage(results: list[Result]) -> dict[str, int]:
    prompt = results[0].info["usage"]["prompt_tokens"]
    completion = sum(result.info["usage"]["completion_tokens"] for result in results)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
