"""Histories as clients send them to the chat and Responses routes, and the inputs that they become."""

import pytest

from triton_omni.api.conversation import ImagePart, TextPart
from triton_omni.serving.openai.routes import chat
from triton_omni.serving.openai.routes.responses import reading
from triton_omni.serving.openai.wire.errors import ApiError
from triton_omni.settings import Settings

URL = f"data:image/png;base64,{'A' * 40}"
TOOL, FUNCTION = {"type": "image_generation"}, {"type": "function", "name": "add"}
CALL = {"name": "add", "arguments": "[1, 2]"}
ASKED = {"role": "user", "content": "sum?"}


def chatting(turns, **fields):
    return chat.read({"messages": turns, **fields}, Settings()).call


def responding(turns, **fields):
    return reading.read({"input": turns, **fields}, Settings()).call


def said(call):
    """What comes before the prompt, the prompt, and the answer's start."""

    def shown(part):
        if isinstance(part, ImagePart):
            return "old picture" if part.history else "new picture"
        return part.text if isinstance(part, TextPart) else type(part).__name__

    return [*map(shown, call.parts)], call.request.text_input, call.request.answer_prefix


def refusal(read, *turns, **fields):
    with pytest.raises(ApiError) as caught:
        read(*turns, **fields)
    param = caught.value.body["error"]["param"]
    assert str(caught.value).startswith(param)
    return param


@pytest.mark.parametrize("read", [chatting, responding])
@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ("user:a system:b developer:c", (["b", "c"], "a", "")),
        ("user:a assistant:b user:c system:d", (["a", "b", "d"], "c", "")),
        ("system:a system:b", (["a"], "b", "")),
        ("system:a user:b assistant:c", (["a"], "b", "c")),
        ("user:a system:b assistant:c", (["b"], "a", "c")),
        ("user:a assistant:b system:c", (["a", "b"], "c", "")),
        ("user:a assistant:b assistant:c assistant:", ([], "a", "b\nc")),
        ("user:a assistant:", ([], "a", "")),
        ("assistant:a", ([], "", "a")),
        (f"user:a assistant:b![]({URL})c", (["a", "b", "old picture"], "", "c")),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_how_a_conversation_ends(read, turns, expected):
    pairs = [turn.partition(":") for turn in turns.split()]
    assert said(read([{"role": role, "content": text} for role, _, text in pairs])) == expected


def test_a_tool_choice_that_the_model_overrides_is_listed():
    assert responding("a", model="bagel-image", tool_choice="none").ignored == ["tool_choice"]


def test_a_picture_is_the_last_turns_even_if_instructions_follow():
    content = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": URL}}]
    turns = [{"role": "user", "content": content}, {"role": "system", "content": "b"}]
    assert said(chatting(turns)) == (["b", "new picture"], "a", "")


def test_another_models_thoughts_and_calls_read_the_same_on_both_routes():
    thought = {"type": "reasoning", "text": "hm"}
    answer = {"role": "assistant", "content": [thought], "reasoning_content": "hm", "refusal": None}
    answer["tool_calls"] = [{"id": "1", "type": "function", "function": CALL}]
    from_chat = chatting([ASKED, answer, {"role": "tool", "tool_call_id": "1", "content": "3"}])
    items = [{"type": "reasoning", "summary": []}, {"type": "function_call", **CALL}]
    from_items = responding([ASKED, *items, {"type": "function_call_output", "output": "3"}])
    assert said(from_chat) == said(from_items) == (["sum?", "add([1, 2])"], "3", "")
    unread = "content[].reasoning", "reasoning_content", "tool_call_id", "tool_calls[].id"
    assert from_chat.ignored == [f"messages[].{key}" for key in unread]
    assert from_items.ignored == ["input[].reasoning"]


def test_vllms_switches_must_agree_with_the_last_turn():
    begun = [ASKED, {"role": "assistant", "content": "It is"}]
    for turns, continues in (begun, True), ([ASKED], False):
        for name, value in ("continue_final_message", continues), ("add_generation_prompt", not continues):
            assert said(chatting(turns, **{name: value})) == said(chatting(turns))
            assert refusal(chatting, turns, **{name: not value}) == name


def test_the_list_of_ignored_keys_is_short_and_plain_whatever_is_sent():
    keys = {"a\nb": 1, "x" * 1000: 1, **{f"key{number}": 1 for number in range(1000)}}
    ignored = chatting([ASKED | keys] * 3, stream_options=keys).ignored
    assert ignored[:2] == ["messages[].*", "messages[].key0"]
    assert (len(ignored), max(map(len, ignored))) == (65, len("stream_options.*"))


@pytest.mark.parametrize(
    ("fields", "modality", "ignored"),
    [
        ({}, "text", []),
        ({"tools": [FUNCTION]}, "text", ["tools"]),
        ({"tools": [FUNCTION, TOOL]}, "image", ["tools"]),
        ({"tools": [TOOL], "tool_choice": "none"}, "text", ["tools"]),
        ({"tools": [TOOL], "tool_choice": "required"}, "image", []),
        ({"tools": [TOOL], "tool_choice": TOOL}, "image", []),
        ({"model": "bagel-image"}, "image", []),
        ({"model": "bagel-interleaved", "tools": [TOOL]}, "interleaved", []),
        ({"tools": [{**TOOL, "partial_images": 1}]}, "image", ["tools[].partial_images"]),
        ({"include": ["reasoning.encrypted_content"], "store": False}, "text", ["include", "store"]),
    ],
    ids=str,
)
def test_when_a_response_draws(fields, modality, ignored):
    call = responding("a cat", **fields)
    assert (call.request.modality, call.ignored) == (modality, ignored)


def test_the_action_generate_leaves_out_earlier_pictures():
    last = {"role": "user", "content": [{"type": "input_image", "image_url": URL}]}
    turns = [{"type": "image_generation_call", "result": URL}, last]
    for action, first in ("edit", "old picture"), ("generate", "DroppedImage"):
        call = responding(turns, tools=[{**TOOL, "action": action}], instructions="be bold")
        assert said(call)[0] == ["be bold", first, "new picture"]


@pytest.mark.parametrize(
    ("turns", "fields", "param"),
    [
        (None, {}, "input"),
        ([{"type": "reasoning"}], {}, "input"),
        ([ASKED] * 70_000, {}, "input"),
        (["hi"], {}, "input[0]"),
        ([{"id": "msg_1"}], {}, "input[0].id"),
        ([{"type": "image_generation_call", "id": "ig_1"}], {}, "input[0].id"),
        ([{"role": "robot", "content": "hi"}], {}, "input[0].role"),
        ([{"role": "user"}, ASKED], {}, "input[0].content"),
        ([{"role": "user", "content": [{"type": "input_text"}]}], {}, "input[0].content[0].text"),
        ("hi", {"instructions": ["a"]}, "instructions"),
        ("hi", {"max_output_tokens": 0}, "max_output_tokens"),
        ("hi", {"reasoning": "high"}, "reasoning"),
        ("hi", {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ("hi", {"text": {"format": {"type": "json_object"}}, "tools": [TOOL]}, "text.format"),
        ("hi", {"tools": [FUNCTION], "tool_choice": "required"}, "tool_choice"),
        ("hi", {"tools": [FUNCTION, {**TOOL, "size": "8x8"}]}, "tools[1].size"),
        ("hi", {"tools": [{**TOOL, "output_format": "gif"}]}, "tools[0].output_format"),
        ("hi", {"tools": [{**TOOL, "action": "edit"}]}, "tools[0].action"),
        ("hi", {"tools": [{**TOOL, "input_image_mask": {"image_url": URL}}]}, "tools[0].input_image_mask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_response_names_the_clients_field(turns, fields, param):
    assert refusal(responding, turns, **fields) == param
