"""Holds the table of fields in docs/openai.md against the SDK's types, and against what the routes do."""

import copy
import dataclasses
import re
from collections import abc
from functools import partial
from typing import get_args, get_origin

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.image_edit_params import ImageEditParamsStreaming
from openai.types.image_generate_params import ImageGenerateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import get_type_hints, is_typeddict

from tests.support.install import ROOT
from triton_omni.serving.openai.routes import chat, pictures
from triton_omni.serving.openai.routes.responses import reading
from triton_omni.serving.openai.wire.errors import ApiError
from triton_omni.settings import Settings

# The fields that vLLM 0.33.0's `ChatCompletionRequest` and `ResponsesRequest` add to OpenAI's.
VLLM = """
    cache_salt chat_template_kwargs ec_transfer_params ignore_eos include_reasoning include_stop_str_in_output
    kv_transfer_params media_io_kwargs min_p mm_payload mm_processor_kwargs priority repetition_penalty
    request_id return_mm_kwargs session_id skip_special_tokens spaces_between_special_tokens stop_token_ids
    top_k vllm_xargs watermarking structured_outputs.json structured_outputs.regex structured_outputs.choice
    structured_outputs.json_object structured_outputs.grammar structured_outputs.structural_tag
    structured_outputs.whitespace_pattern structured_outputs.disable_any_whitespace
    structured_outputs.disable_additional_properties
"""
VLLM_CHAT = """
    add_generation_prompt add_special_tokens allowed_token_ids bad_words chat_template continue_final_message
    documents echo length_penalty logprob_token_ids min_tokens prompt_logprobs repetition_detection
    return_prompt_text return_token_ids return_token_offsets return_tokens_as_token_ids return_weight_versions
    routed_experts_prompt_start stream_interval stream_options.continuous_usage_stats thinking_token_budget
    truncate_prompt_tokens truncation_side use_beam_search
"""
VLLM_RESPONSES = """
    enable_response_messages frequency_penalty logit_bias presence_penalty previous_input_messages seed stop
"""

TOOL, SCHEMA, CALL = {"type": "image_generation"}, {"type": "string"}, {"name": "f", "arguments": "{}"}
PICTURE, TEXT = {"type": "input_image", "image_url": "AAAA"}, {"type": "input_text", "text": "a"}
REFUSAL = {"type": "refusal", "refusal": "no"}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "AAAA"}}]},
        {
            "role": "assistant",
            "content": [{"type": "text", "text": "a"}, REFUSAL],
            "function_call": CALL,
            "tool_calls": [{"function": CALL}, {"custom": {"name": "g", "input": "b"}}],
        },
        {"role": "user", "content": "a cat"},
    ]
}
RESPONSE = {
    "input": [
        {"role": "assistant", "content": [TEXT, REFUSAL, PICTURE]},
        {"type": "image_generation_call", "result": "AAAA"},
        {"type": "function_call", **CALL},
        {"type": "custom_tool_call", "name": "g", "input": "b"},
        {"type": "function_call_output", "output": [TEXT, PICTURE]},
        {"role": "user", "content": "a cat"},
    ]
}
DRAWING = {"prompt": "a cat", "images": [{"image_url": "AAAA"}]}


@dataclasses.dataclass
class Route:
    row: str
    read: abc.Callable
    params: type
    body: dict
    from_vllm: str = ""


ROUTES = {
    "generations": Route("Images", partial(pictures.read, edit=False), ImageGenerateParamsStreaming, DRAWING),
    "edits": Route("Images", partial(pictures.read, edit=True), ImageEditParamsStreaming, DRAWING),
    "chat": Route("Chat", chat.read, CompletionCreateParamsStreaming, CHAT, VLLM + VLLM_CHAT),
    "responses": Route(
        "Responses", reading.read, ResponseCreateParamsStreaming, RESPONSE, VLLM + VLLM_RESPONSES
    ),
}

# Of each union, the types that are read. The last test covers the others.
READ_TYPES = {
    "messages[].content[]": {"text", "refusal", "image_url"},
    "input[]": {"message", "image_generation_call", "function_call", "custom_tool_call"}
    | {"function_call_output", "custom_tool_call_output"},
    "input[].content[]": {"input_text", "output_text", "refusal", "input_image"},
    "input[].output[]": {"input_text", "input_image"},
    "tools[]": {"image_generation"},
    "tool_choice": {"image_generation", "allowed_tools"},
}

# By a field's last key or whole path, a value that asks for something. Any other field gets "x".
VALUES = {
    **dict.fromkeys(("stream", "logprobs", "ignore_eos", "include_usage", "json_object"), True),
    **dict.fromkeys(("n", "seed", "priority", "top_k", "top_logprobs", "partial_images"), 2),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "max_tool_calls"), 2),
    **dict.fromkeys(("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty"), 0.5),
    **dict.fromkeys(("effort", "reasoning_effort"), "low"),
    "schema": {"type": "number"},
    "json": {"type": "number"},
    "model": "bagel-image",
    "size": "32x32",
    "output_format": "webp",
    "output_compression": 2,
    "repetition_penalty": 2,
    "logit_bias": {"1": 2},
    "chat_template_kwargs": {"thinking": True},
    "modalities": ["image"],
    "choice": ["x"],
    "include": ["message.output_text.logprobs"],
    "tools[].action": "generate",
    "tool_choice.mode": "none",
    "tool_choice.tools": [],
    "messages[].role": "assistant",
    "input[].role": "assistant",
}
# What else a request must have for the fields whose paths match.
SETTINGS_FOR = {
    r"tools\[|mask": {"Responses": {"tools": [TOOL]}, "Chat": {"modalities": ["image"]}},
    r"tool_choice\.": {
        "tools": [TOOL],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [TOOL]},
    },
    r"text\.format": {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    r"response_format\.": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    r"partial_images": {"stream": True},
    r"output_compression": {"output_format": "jpeg"},
    r"top_logprobs": {"logprobs": True},
}


def documented(route):
    """Each field's column."""
    page, columns = (ROOT / "docs/openai.md").read_text(), {}
    for line in (
        page.partition("| Where | Served | Ignored | Refused |\n")[2].partition("\n\n")[0].splitlines()[1:]
    ):
        where, *cells = line.strip("| ").split(" | ")
        if where == "All" or route.row in where:
            holder = "".join(f"{name}." for name in re.findall(r"`(.+?)`", where))
            for column, cell in zip(("served", "ignored", "refused"), cells, strict=True):
                columns |= {holder + name: column for name in re.findall(r"`(.+?)`", cell)}
    return columns


def literals(hint):
    return {hint} if isinstance(hint, str) else set().union(*map(literals, get_args(hint)))


def declared(hint, path, unread):
    """Yield the path of each field in a type of the SDK, and add the types that are not read to `unread`."""
    if not is_typeddict(hint):
        is_list = get_origin(hint) in (list, abc.Iterable, abc.Sequence)
        for argument in get_args(hint):
            yield from declared(argument, path + "[]" * is_list, unread)
        return
    hints = get_type_hints(hint)
    types = literals(hints.pop("type", None))
    if path in READ_TYPES:
        unread |= {(path, kind) for kind in types - READ_TYPES[path]}
        if not types & READ_TYPES[path]:
            return
    for key, inner in hints.items():
        yield (field := f"{path}.{key}".removeprefix("."))
        yield from declared(inner, field, unread)


def holders(path):
    return [path[: match.start()].removesuffix("[]") for match in re.finditer(r"\.", path)]


def with_value(body, path, value):
    """A key in a list's objects is changed where they have it, or else added to all of them."""
    objects, (*outer, last) = [body := copy.deepcopy(body)], path.split(".")
    for step in outer:
        key = step.removesuffix("[]")
        found = [each[key] for each in objects if isinstance(each.get(key), dict | list)]
        found = found or [each.setdefault(key, {}) for each in objects]
        objects = [item for each in found for item in (each if isinstance(each, list) else [each])]
    for each in [each for each in objects if last in each] or objects:
        each[last] = value
    return body


def outcome(route, body):
    """Return what the route would do, and what it lists as ignored."""
    asked = route.read(copy.deepcopy(body), Settings())
    call = getattr(asked, "call", asked)
    rendering = [getattr(asked, name, None) for name in ("streams_usage", "summarises")]
    inputs = call.request.model_dump(exclude={"response_format"}), call.request.constraint
    return (inputs, call.parts, call.count, call.streams, call.model, rendering), call.ignored


def behaviour(route, path):
    body = route.body
    for pattern, settings in SETTINGS_FOR.items():
        if re.search(pattern, path):
            body = body | (settings.get(route.row, {}) if "Chat" in settings else settings)
    key = path.rpartition(".")[2]
    usual, usually_ignored = outcome(route, body)
    try:
        changed, ignored = outcome(route, with_value(body, path, VALUES.get(path, VALUES.get(key, "x"))))
    except ApiError as error:
        named = error.body["error"]["code"] != "invalid_argument" or path == "messages[].audio"
        return "refused" if named and key in str(error) else str(error)
    if path in {*ignored} - {*usually_ignored}:
        return "ignored" if changed == usual else "listed, though it has an effect"
    return "served" if changed != usual else "dropped silently"


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_every_field_is_in_the_table_and_does_what_it_says(route):
    columns = documented(route)
    paths = {*declared(route.params, "", set()), *route.from_vllm.split(), *columns}
    outer = {holder for path in paths for holder in holders(path)}
    expected = {}
    for path in paths:
        inherited = [columns[holder] for holder in holders(path) if holder in columns]
        column = columns.get(path) or (inherited or ["missing from the table"])[-1]
        # An object that is served is tested key by key, and any other as a whole.
        if {*inherited} <= {"served"} and (path not in outer or column in ("ignored", "refused")):
            expected[path] = column
    assert {path: behaviour(route, path) for path in expected} == expected


@pytest.mark.parametrize("name", ["chat", "responses"])
def test_every_other_type_is_refused_by_its_name_or_listed(name):
    route, unread = ROUTES[name], set()
    list(declared(route.params, "", unread))
    assert unread
    for path, kind in unread:
        given = [{"type": kind}] if path.endswith("[]") else {"type": kind}
        body = with_value(route.body, path.removesuffix("[]"), given)
        if path == "tools[]":
            assert outcome(route, body)[1] == ["tools"]
        elif (path, kind) != ("input[]", "reasoning"):
            with pytest.raises(ApiError, match=path if path == "tool_choice" else kind):
                outcome(route, body)
