"""`/v1/chat/completions`."""

import re
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from triton_omni.api.conversation import parse_turns
from triton_omni.api.errors import quote
from triton_omni.api.result import Result, Update, content_part, data_url
from triton_omni.serving.openai.backend import Events, all_results
from triton_omni.serving.openai.routes.replies import extras
from triton_omni.serving.openai.wire import dialogue
from triton_omni.serving.openai.wire.dialogue import NO_MODERATION, NO_TOOLS
from triton_omni.serving.openai.wire.errors import invalid, unsupported
from triton_omni.serving.openai.wire.fields import Call, Fields, Unsupported
from triton_omni.serving.openai.wire.ignored import keys
from triton_omni.serving.openai.wire.thoughts import ThoughtSplitter
from triton_omni.serving.openai.wire.vllm_fields import take_vllm_fields
from triton_omni.settings import Settings

_UNSUPPORTED: Unsupported = {
    "web_search_options": ((), NO_TOOLS),
    "audio": ((), "BAGEL answers with text or a picture"),
    "moderation": NO_MODERATION,
}
_CALL_KEYS = keys("name", "arguments", "input")
_TURN_KEYS = keys(
    "role",
    "images",
    content=keys("type", "text", "refusal", image_url=keys("url")),
    tool_calls=keys("type", function=_CALL_KEYS, custom=_CALL_KEYS),
    function_call=_CALL_KEYS,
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
    fields.ignore("verbosity")
    take_vllm_fields(fields)
    _take_tools(fields)
    _take_messages(fields)
    dialogue.take_modalities(fields)
    dialogue.take_effort(fields, "reasoning_effort")
    fields.rename("max_completion_tokens", "max_tokens")
    fields.set("response_format", asked := fields.take("response_format"), "response_format")
    fields.ignored.add_unread("response_format", asked, keys("type", json_schema=keys("schema")))

    if not isinstance(options := fields.take("stream_options", {}), dict):
        raise invalid("stream_options", f"stream_options is {quote(options)}: must be a JSON object")
    fields.ignored.add_unread("stream_options", options, keys("include_usage"))
    return Chat(fields.finish(), options.get("include_usage") is True, bool(_PREFERS_MINIMAL.search(prefer)))


def _take_tools(fields: Fields) -> None:
    """Chat pages offer tools unasked, and an answer that calls none is a valid one."""
    fields.ignore("tools", "functions")
    for name in ("tool_choice", "function_call"):
        match fields.take(name, "none"):
            case "none" | "auto" | {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}:
                pass
            case _:
                raise unsupported(name, f"{NO_TOOLS}, so it can only be auto or none")


def _take_messages(fields: Fields) -> None:
    turns = fields.take("messages")
    continues = dialogue.take_turns(fields, "messages", turns, parse_turns)
    fields.ignored.add_unread("messages", turns, _TURN_KEYS)
    advice = "a last turn is continued if it is the assistant's, and answered otherwise"
    fields.refuse(
        {
            "continue_final_message": ((continues,), advice),
            "add_generation_prompt": ((not continues,), advice),
        }
    )


async def reply(call: Call, events: Events) -> dict[str, Any]:
    results = await all_results(events)
    choices: list[dict[str, Any]] = []
    for index, result in enumerate(results):
        if call.request.interleaves:
            said = _content(call, result.contents)
        else:
            said = _content(call, result.files) | ThoughtSplitter(call.request).add(result.text, final=True)
        message = {"role": "assistant", "content": "", **said}
        ending = {"finish_reason": result.info["finish_reason"], **extras(call, result)}
        logprobs = _logprobs(result.info["logprobs"]) if call.request.logprobs else None
        choices.append({"index": index, "message": message, "logprobs": logprobs, **ending})
    if call.names.get("n") == "num_outputs_per_prompt" and call.request.modality == "image":
        del choices[1:]  # vLLM-Omni's clients look for all their pictures in the first
        choices[0]["message"].update(_content(call, [result.image_bytes for result in results]))
    header = _header(call, "chat.completion")
    return {**header, "choices": choices, "usage": _usage(results), "info": choices[0]["info"]}


async def chunks(chat: Chat, events: Events) -> AsyncIterator[dict[str, Any]]:
    call, results = chat.call, []
    header = _header(call, "chat.completion.chunk") | ({"usage": None} if chat.streams_usage else {})
    splitters: dict[int, ThoughtSplitter] = {}

    def chunk(
        index: int, delta: dict[str, Any], ending: str | None = None, tokens: Sequence[Any] = (), **more: Any
    ) -> dict[str, Any]:
        logprobs = _logprobs(tokens) if tokens else None
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": ending}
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
            if (delta := splitters[index].add(event.text)) or event.logprobs:
                yield chunk(index, delta, tokens=event.logprobs, part=event.part)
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


def _logprobs(tokens: Sequence[Any]) -> dict[str, Any]:
    return {"content": tokens, "refusal": None}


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


def _usage(results: list[Result]) -> dict[str, Any]:
    prompt = results[0].info["usage"]["prompt_tokens"]
    completion = sum(result.info["usage"]["completion_tokens"] for result in results)
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    if thought := sum(result.info["usage"].get("reasoning_tokens", 0) for result in results):
        usage["completion_tokens_details"] = {"reasoning_tokens": thought}
    return usage
