"""`/v1/chat/completions`. Pictures come back as vLLM-Omni sends them: a list of `image_url` parts."""

import base64
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from triton_omni.errors import RequestError, quote
from triton_omni.history import TextPart, read_history
from triton_omni.result import Result, Update
from triton_omni.serving.openai.backend import Events
from triton_omni.serving.openai.errors import invalid, translate, unsupported
from triton_omni.serving.openai.fields import MODEL_ID, Call, Fields, Unsupported, as_json
from triton_omni.serving.openai.replies import extras
from triton_omni.serving.openai.thoughts import ThoughtSplitter
from triton_omni.settings import Settings

_NO_TOOLS = "BAGEL calls no tools"
_PLAIN_SAMPLING = "sampling has temperature and top_p only"
_NO_LOGPROBS = "the server returns no probabilities"
_UNSUPPORTED: Unsupported = {
    "tools": (([],), _NO_TOOLS),
    "functions": (([],), _NO_TOOLS),
    "tool_choice": (("none", "auto"), _NO_TOOLS),
    "function_call": (("none", "auto"), _NO_TOOLS),
    "web_search_options": ((), _NO_TOOLS),
    "audio": ((), "BAGEL answers with text or a picture"),
    "response_format": (({"type": "text"},), "decoding is not constrained"),
    "frequency_penalty": ((0,), _PLAIN_SAMPLING),
    "presence_penalty": ((0,), _PLAIN_SAMPLING),
    "logit_bias": (({},), _PLAIN_SAMPLING),
    "logprobs": ((False,), _NO_LOGPROBS),
    "top_logprobs": ((0,), _NO_LOGPROBS),
    "verbosity": (("medium",), "ask for the length in the prompt"),
    "moderation": ((), "this server filters nothing"),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_VLLM_OMNI_WRAPPERS = (
    re.compile(
        r"<\|im_start\|>user\n(?:<\|image_pad\|>\n)?(.*)<\|im_end\|>\n<\|im_start\|>assistant\n", re.DOTALL
    ),
    re.compile(r"<\|im_start\|>(.*)<\|im_end\|>", re.DOTALL),
)


@dataclass(frozen=True)
class Chat:
    call: Call
    streams: bool
    streams_usage: bool


def read(given: dict[str, Any], settings: Settings) -> Chat:
    fields = Fields(given, _UNSUPPORTED)
    _take_messages(fields)
    _take_modalities(fields)
    fields.set("max_tokens", fields.take("max_completion_tokens"), "max_completion_tokens")
    if (effort := fields.take("reasoning_effort")) is not None:
        if effort not in _EFFORTS:
            allowed = ", ".join(_EFFORTS)
            raise invalid(
                "reasoning_effort", f"reasoning_effort is {quote(effort)}: must be one of {allowed}"
            )
        fields.set("think", effort != "none", "reasoning_effort")

    streams, options = fields.take("stream", False), fields.take("stream_options", {})
    if not isinstance(streams, bool):
        raise invalid("stream", f"stream is {quote(streams)}: must be true or false")
    if not isinstance(options, dict):
        raise invalid("stream_options", f"stream_options is {quote(options)}: must be a JSON object")
    return Chat(fields.finish(settings), streams, options.get("include_usage") is True)


def _take_messages(fields: Fields) -> None:
    turns = fields.take("messages")
    if not isinstance(turns, list) or not turns:
        raise invalid("messages", "messages must be a list of at least one turn")
    for index, turn in enumerate(turns):
        if isinstance(turn, dict) and (
            turn.get("role") in ("tool", "function") or turn.get("tool_calls") or turn.get("function_call")
        ):
            raise unsupported(f"messages[{index}]", f"it is a tool call or its result, and {_NO_TOOLS}")
    last, texts = f"messages[{len(turns) - 1}]", []
    try:
        for field, part in read_history(as_json(turns, "messages")):
            if field.startswith(last) and isinstance(part, TextPart):
                texts.append(part.text)
            elif field.startswith(last) and not isinstance(part, TextPart):
                fields.add_source(part.data, field)
    except RequestError as error:
        raise translate(error, {}) from None
    if (role := turns[-1]["role"]) != "user":
        raise invalid(f"{last}.role", f"{last}.role is {quote(role)}: the last turn must be the user's")
    fields.set("text_input", _unwrapped("\n".join(texts)), last)
    if turns[:-1]:
        fields.set("messages", as_json(turns[:-1], "messages"), "messages")


def _unwrapped(prompt: str) -> str:
    """vLLM-Omni's BAGEL clients wrap a prompt in markers. We add our own, so theirs would be words."""
    for wrapper in _VLLM_OMNI_WRAPPERS:
        if (match := wrapper.fullmatch(prompt)) and "<|" not in match[1]:
            return match[1]
    return prompt


def _take_modalities(fields: Fields) -> None:
    modality, modalities = fields.take("modality"), fields.take("modalities")
    if modalities is not None:
        if not (
            isinstance(modalities, list) and modalities and all(m in ("text", "image") for m in modalities)
        ):
            raise invalid("modalities", f"modalities is {quote(modalities)}: must list text, image or both")
        fields.set("modality", "image" if "image" in modalities else "text", "modalities")
    fields.set("modality", "text" if modality is None and modalities is None else modality, "modality")


def reply(call: Call, results: list[Result]) -> dict[str, Any]:
    choices = []
    for index, result in enumerate(results):
        words = ThoughtSplitter(call.request).add(result.text, final=True)
        message = {"role": "assistant", "content": _picture(call, result) or "", **words}
        ending = {"finish_reason": result.info["finish_reason"], **extras(call, result)}
        choices.append({"index": index, "message": message, "logprobs": None, **ending})
    header = _header(call, "chat.completion")
    return {**header, "choices": choices, "usage": _usage(results), "info": results[0].info}


async def chunks(chat: Chat, events: Events) -> AsyncIterator[dict[str, Any]]:
    call, results = chat.call, []
    header = _header(call, "chat.completion.chunk")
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
            if event.event == "step":
                yield chunk(index, {}, progress={"step": event.step, "steps": event.steps})
            continue
        results.append(event)
        if delta := splitters[index].add("", final=True):
            yield chunk(index, delta)
        if picture := _picture(call, event):
            yield chunk(index, {"content": picture}, modality="image")
        yield chunk(index, {}, event.info["finish_reason"], **extras(call, event))
    if chat.streams_usage:
        yield {**header, "choices": [], "usage": _usage(results)}


def _header(call: Call, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{call.id}", "object": kind, "created": int(time.time()), "model": MODEL_ID}


def _picture(call: Call, result: Result) -> list[dict[str, Any]]:
    url = f"data:image/{call.request.output_format};base64,{base64.b64encode(result.image_bytes).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}] if result.image_bytes else []


def _usage(results: list[Result]) -> dict[str, int]:
    prompt = results[0].info["usage"]["prompt_tokens"]
    completion = sum(result.info["usage"]["completion_tokens"] for result in results)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
