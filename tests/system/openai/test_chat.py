"""Chat completions, driven by OpenAI's own package."""

import json
from typing import Literal

import pydantic
import pytest

from tests.support import reference
from tests.system.openai.support import PICTURES, QUICK, file_in, picture_part, text_part


def joined(chunks, key, index=0):
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(delta, key, None) or "" for delta in deltas)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["describe", "chat"])
def test_the_reference_texts(keyless_server, name, stream):
    inputs, expected = reference.request(name), reference.CASES[name]["expected"]
    content = [text_part(inputs["text_input"]), *map(picture_part, inputs["images"])]
    asked = {"model": "bagel", "messages": [{"role": "user", "content": content}]}
    asked["max_completion_tokens"] = inputs["max_tokens"]
    if stream:
        with keyless_server.sdk.chat.completions.stream(**asked, stream_options={"include_usage": True}) as s:
            pieces = [event.delta for event in s if event.type == "content.delta" and event.delta]
            completion = s.current_completion_snapshot
        assert len(pieces) > 1
    else:
        completion = keyless_server.sdk.chat.completions.create(**asked)
    assert completion.choices[0].message.content == expected["text"]
    assert completion.choices[0].finish_reason == "length"
    usage, prompt_tokens = completion.usage, expected["branches"]["gen"]["tokens"]
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt_tokens, inputs["max_tokens"])
    assert usage.total_tokens == prompt_tokens + inputs["max_tokens"]


def test_a_stop_string_ends_the_answer(keyless_server):
    inputs, text = reference.request("chat"), reference.CASES["chat"]["expected"]["text"]
    (choice,) = keyless_server.chat(inputs["text_input"], stop=text[14:18]).choices
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(text[14:18])], "stop")


def test_a_reply_can_be_sent_back_as_history(server):
    earlier = [{"role": "system", "content": "be brief"}]
    drawn = server.chat("a cat", earlier, modalities=["image"], **QUICK).choices[0].message
    assert (
        file_in(drawn.content)
        == server.client.generate("a cat", messages=json.dumps(earlier), **QUICK).image_bytes
    )

    earlier += [{"role": "user", "content": "a cat"}, drawn.model_dump(warnings=False)]
    edited = server.chat(
        [text_part("like this"), picture_part(PICTURES[0])], earlier, modalities=["image"], **QUICK
    )
    expected = server.client.generate("like this", PICTURES[0], messages=json.dumps(earlier), **QUICK)
    assert file_in(edited.choices[0].message.content) == expected.image_bytes
    assert [span["kind"] for span in edited.info["spans"]].count("vae") == 2


def test_a_turn_with_several_texts_keeps_its_order(server):
    content, inputs = (
        [text_part("first"), picture_part(PICTURES[0]), text_part("what color?")],
        {"max_tokens": 8},
    )
    earlier = json.dumps([{"role": "user", "content": "first"}])
    expected = server.client.generate("what color?", PICTURES[0], messages=earlier, modality="text", **inputs)
    answer = server.chat(content, **inputs)
    assert [span["kind"] for span in answer.info["spans"]] == ["text", "vit", "text"]
    assert answer.choices[0].message.content == expected.text


def test_a_follow_up_question_finds_its_picture_in_the_cache(server):
    content, inputs = (
        [text_part("what is it?"), picture_part(PICTURES[0])],
        {"max_tokens": 2, "user": "follow-up"},
    )
    first = server.chat(content, **inputs)
    earlier = [{"role": "user", "content": content}, first.choices[0].message.model_dump()]
    assert (
        server.chat("and its color?", earlier, **inputs).info["cached_tokens"]
        == first.info["spans"][0]["tokens"]
    )


def test_a_streamed_picture_follows_its_thought_and_its_steps(server):
    inputs = {**QUICK, "max_tokens": 6, "ignore_eos": True}
    expected = server.client.generate("a cat", think=True, **inputs)
    chunks = list(
        server.chat("a cat", stream=True, modalities=["text", "image"], reasoning_effort="low", **inputs)
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert joined(chunks, "reasoning_content") == expected.text != ""
    *_, first_step, last_step, picture, ending = chunks
    assert [first_step.progress, last_step.progress] == [{"step": 1, "steps": 2}, {"step": 2, "steps": 2}]
    assert picture.modality == "image"
    assert file_in(picture.choices[0].delta.content) == expected.image_bytes
    assert ending.choices[0].finish_reason == "length"
    assert ending.info["request"] == expected.info["request"]


def test_choice_i_uses_seed_plus_i(server):
    inputs = {"temperature": 1.5, "max_tokens": 8, "ignore_eos": True}
    expected = [server.client.generate("hi", modality="text", seed=seed, **inputs).text for seed in (5, 6)]
    assert expected[0] != expected[1]
    whole = server.chat("hi", n=2, seed=5, **inputs)
    assert [choice.message.content for choice in whole.choices] == expected
    assert whole.usage.completion_tokens == 16
    chunks = list(server.chat("hi", stream=True, n=2, seed=5, **inputs))
    assert [joined(chunks, "content", index) for index in range(2)] == expected


@pytest.mark.parametrize(
    ("sent", "prompt"),
    [
        ("<|im_start|>a cat<|im_end|>", "a cat"),
        ("<|im_start|>user\n<|image_pad|>\na cat<|im_end|>\n<|im_start|>assistant\n", "a cat"),
        ("<|im_start|>a<|im_end|> and <|im_start|>b<|im_end|>", None),
        ("what is <|im_end|>", None),
    ],
)
def test_only_vllm_omnis_wrapping_is_taken_off(server, sent, prompt):
    assert server.chat(sent, max_tokens=1).info["request"]["text_input"] == (prompt or sent)


def test_log_probabilities_are_tritons_and_a_stream_adds_up_to_them(server):
    inputs = {"logprobs": True, "top_logprobs": 2, "max_tokens": 6, "frequency_penalty": 1.5}
    expected = server.client.generate("hi", modality="text", **inputs).logprobs
    assert [len(entry["top_logprobs"]) for entry in expected] == [2] * 6
    asked = {"model": "bagel", "messages": [{"role": "user", "content": "hi"}], **inputs}
    whole = server.sdk.chat.completions.create(**asked)
    with server.sdk.chat.completions.stream(**asked) as stream:
        list(stream)
    for completion in whole, stream.current_completion_snapshot:
        assert [entry.to_dict() for entry in completion.choices[0].logprobs.content] == expected
    assert "logprobs" not in whole.info | whole.choices[0].info


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    round: bool


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the SDK's, when it sends `parsed` back
def test_parse_gives_an_object_even_from_random_weights(server):
    asked = {"model": "bagel", "messages": [{"role": "user", "content": "what is it?"}]}
    message = server.sdk.chat.completions.parse(**asked, response_format=Verdict).choices[0].message
    assert isinstance(message.parsed, Verdict)
    with server.sdk.chat.completions.stream(**asked, response_format=Verdict) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed
    again = server.chat("sure?", [*asked["messages"], message], structured_outputs={"choice": ["yes", "no"]})
    assert again.choices[0].message.content in ("yes", "no")


def test_a_last_turn_by_the_assistant_is_continued(server):
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Well,"}]
    (choice,) = server.sdk.chat.completions.create(model="bagel", messages=turns, max_tokens=6).choices
    begun, plain = (
        server.client.generate("hi", modality="text", max_tokens=6, answer_prefix=x) for x in ("Well,", "")
    )
    assert choice.message.content == begun.text != plain.text


def test_fields_that_ask_for_nothing_are_accepted(server):
    neutral = {"tools": [], "tool_choice": "auto", "frequency_penalty": 0.0, "logprobs": False, "store": True}
    completion = server.chat("hi", max_tokens=4, user="ada", response_format={"type": "text"}, **neutral)
    assert (
        completion.choices[0].message.content
        == server.client.generate("hi", modality="text", max_tokens=4).text
    )
