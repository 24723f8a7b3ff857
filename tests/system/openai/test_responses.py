"""Responses, driven by OpenAI's own package, give what Triton's route gives."""

import base64
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support import reference
from tests.support.responses import final_response, typed
from tests.support.server import wait_until
from tests.system.openai.support import ENDLESS_DRAWING, PICTURES, QUICK, data_url, picture_part

TOOL = {"type": "image_generation"}


def both_ways(server, **asked):
    """Return the unstreamed response and the events of the same request, once they are shown to agree."""
    raw = server.sdk.responses.with_raw_response.create(**{"model": "bagel", **asked})
    whole = openai.types.responses.Response.model_validate_json(raw.text, strict=True)
    events = list(server.sdk.responses.create(**{"model": "bagel", **asked}, stream=True))
    streamed = final_response([event.to_dict() for event in events])
    outputs = [[item.model_dump(exclude={"id"}) for item in each.output] for each in (whole, streamed)]
    assert (whole.status, outputs[0]) == (streamed.status, outputs[1])
    return raw.parse(), events


def test_a_question_about_a_picture_gets_the_reference_text(keyless_server):
    inputs, expected = reference.request("describe"), reference.CASES["describe"]["expected"]
    picture = {"type": "input_image", "image_url": data_url(inputs["images"][0]), "detail": "auto"}
    turn = {"role": "user", "content": [{"type": "input_text", "text": inputs["text_input"]}, picture]}
    response, _ = both_ways(keyless_server, input=[turn], max_output_tokens=inputs["max_tokens"])
    assert response.output_text == expected["text"]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    usage = response.usage.input_tokens, response.usage.output_tokens
    assert usage == (expected["branches"]["gen"]["tokens"], inputs["max_tokens"])
    assert response.usage.output_tokens_details.reasoning_tokens == 0
    assert response.info["ignored"] == ["input[].content[].detail"]


def test_the_tool_draws_after_a_thought_and_its_output_can_be_sent_back(server):
    inputs = {**QUICK, "ignore_eos": True}
    tool = {**TOOL, "size": "96x48", "output_format": "webp", "output_compression": 50, "partial_images": 1}
    asked = {"instructions": "be bold", "reasoning": {"effort": "low"}, "max_output_tokens": 6}
    response, events = both_ways(server, input="a cat", tools=[tool], **asked, extra_body=inputs)
    earlier = [{"role": "system", "content": "be bold"}]
    file = {"width": 96, "height": 48, "output_format": "webp", "output_compression": 50}
    expected = server.client.generate(
        "a cat", messages=json.dumps(earlier), think=True, max_tokens=6, **file, **inputs
    )
    thought, picture = response.output
    assert (thought.content[0].text, base64.b64decode(picture.result)) == expected.contents
    assert (response.status, picture.size) == ("completed", "96x48")
    assert response.usage.output_tokens_details.reasoning_tokens == 6
    assert [event.partial_image_index for event in events if event.type.endswith("partial_image")] == [0]

    turns = [{"role": "user", "content": "a cat"}, *response.output, {"role": "user", "content": "bluer"}]
    with server.sdk.responses.stream(model="bagel", input=turns, tools=[TOOL], extra_body=QUICK) as stream:
        (edited,) = stream.get_final_response().output
    earlier = [turns[0], {"role": "assistant", "content": [picture_part(expected.image_bytes)]}]
    expected = server.client.generate("bluer", messages=json.dumps(earlier), **QUICK)
    assert base64.b64decode(edited.result) == expected.image_bytes


def test_an_interleaved_answer_is_its_items_in_order(keyless_server):
    inputs = reference.request("interleaved_from_text")
    turns = [*json.loads(inputs["messages"]), {"role": "user", "content": inputs["text_input"]}]
    extra = {name: inputs[name] for name in inputs.keys() - {"messages", "text_input", "modality", "images"}}
    events = keyless_server.sdk.responses.create(
        model="bagel-interleaved", input=turns, stream=True, extra_body=extra
    )
    first, picture, last = final_response([event.to_dict() for event in events]).output
    contents = first.content[0].text, base64.b64decode(picture.result), last.content[0].text
    assert contents == keyless_server.client.generate(**inputs).contents


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    round: bool


def test_parse_gives_an_object_even_from_random_weights(server):
    asked = {"model": "bagel", "input": "what is it?", "text_format": Verdict}
    parsed = server.sdk.responses.parse(**asked)
    assert isinstance(parsed.output_parsed, Verdict)
    with server.sdk.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    turns = [{"role": "user", "content": "what is it?"}, *parsed.output, {"role": "user", "content": "sure?"}]
    assert (
        server.sdk.responses.create(model="bagel", input=turns, max_output_tokens=1).usage.output_tokens == 1
    )


def test_log_probabilities_are_tritons(server):
    response, events = both_ways(server, input="hi", top_logprobs=2, max_output_tokens=5)
    expected = server.client.generate("hi", modality="text", logprobs=True, top_logprobs=2, max_tokens=5)
    assert [entry.to_dict() for entry in response.output[0].content[0].logprobs] == expected.logprobs != []
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert [entry.to_dict() for event in deltas for entry in event.logprobs] == expected.logprobs
    assert "logprobs" not in response.info


@pytest.mark.parametrize(
    ("asked", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        (
            {"text": {"format": {"type": "json_schema", "name": "x", "schema": {"type": "colour"}}}},
            "text.format",
        ),
        ({"input": [{"role": "user", "content": "é" * 3000}, {"role": "user", "content": "hi"}]}, "input"),
        (
            {"input": [{"type": "image_generation_call", "result": data_url(PICTURES[0][:200])}]},
            "input[0].result",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_its_status_and_the_clients_field_even_in_a_stream(server, asked, param):
    with pytest.raises(openai.BadRequestError) as caught:
        server.sdk.responses.create(**{"model": "bagel", "input": "hi", **asked}, stream=True)
    assert caught.value.param == param
    assert caught.value.body["message"].startswith(param)


def test_a_failure_in_a_stream_raises_and_ends_the_response(server):
    body = {"input": "a cat", "tools": [TOOL], "stream": True, "timeout_ms": 400, **ENDLESS_DRAWING}
    with pytest.raises(openai.APIError) as caught:
        list(server.sdk.responses.create(model="bagel", stream=True, extra_body=body))
    assert caught.value.code == "timeout"
    lines = server.call("/v1/responses", body)[1].splitlines()
    *_, error, failed = typed([json.loads(line[6:]) for line in lines if line.startswith(b"data: ")])
    assert (error.code, failed.response.status) == ("timeout", "failed")


def test_leaving_a_stream_stops_the_work(server):
    before = server.ended("cancelled")
    with server.sdk.responses.stream(
        model="bagel-image", input="a cat", extra_body=ENDLESS_DRAWING
    ) as stream:
        next(event for event in stream if event.type == "response.image_generation_call.generating")
    wait_until(lambda: server.ended("cancelled") == before + 1, what="a cancellation")
    server.wait_until_idle()
