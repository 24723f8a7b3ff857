"""Interleaved answers on the chat route, through OpenAI's own package."""

import json

import openai
import pytest

from tests.support import reference
from tests.system.openai.support import data_url, picture_part, text_part

CASE = "interleaved_from_text"
INPUTS = reference.INTERLEAVED[CASE]["request"]
TURNS = [*json.loads(INPUTS["messages"]), {"role": "user", "content": INPUTS["text_input"]}]
EXTRA = {name: INPUTS[name] for name in INPUTS.keys() - {"messages", "text_input", "modality"}}
ASKED = {"model": "bagel-interleaved", "messages": TURNS, "extra_body": EXTRA}
AS_BAGEL = {**ASKED, "model": "bagel", "extra_body": {**EXTRA, "modality": "interleaved"}}


@pytest.fixture(scope="module")
def expected(keyless_server):
    result = keyless_server.client.generate(**reference.request(CASE))
    reference.assert_parts_match(CASE, result)
    return result.contents


@pytest.mark.parametrize("streaming", [ASKED, AS_BAGEL], ids=["its own model", "bagel"])
def test_a_stream_adds_up_to_the_markdown_of_its_own_model(keyless_server, expected, streaming):
    first, file, last = expected
    (whole,) = keyless_server.sdk.chat.completions.create(**ASKED).choices
    with keyless_server.sdk.chat.completions.stream(**streaming) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        (streamed,) = stream.current_completion_snapshot.choices
    for choice in whole, streamed:
        assert choice.message.content == f"{first}\n\n![image]({data_url(file)})\n\n{last}"
        assert choice.message.images == [{**picture_part(file), "index": 0}]
        assert choice.finish_reason == "length"
    parts = [chunk.part for chunk in chunks[1:-1]]
    assert parts == sorted(parts)
    assert set(parts) == {0, 1, 2}


def test_either_form_can_be_sent_back_as_history(keyless_server, expected):
    chat, (first, file, last) = keyless_server.sdk.chat.completions, expected
    listed, markdown = (chat.create(**asked).choices[0].message for asked in (AS_BAGEL, ASKED))
    assert listed.content == [text_part(first), picture_part(file), text_part(last)]
    answers = [
        keyless_server.chat("and then?", [*TURNS, turn], max_tokens=6)
        for turn in ({"role": "assistant", "content": listed.content}, markdown)
    ]
    spans = [[(span["kind"], span["tokens"]) for span in answer.info["spans"]] for answer in answers]
    assert spans[0] == spans[1]
    assert [kind for kind, _ in spans[0]][-3:] == ["vit", "text", "text"]
    assert answers[0].choices[0].message.content == answers[1].choices[0].message.content


@pytest.mark.parametrize(
    ("extra", "param", "advice"),
    [
        ({"max_pictures": 99}, "max_pictures", "max_pictures 14 would fit"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "system prompt"),
        ({"modalities": ["text"]}, "modalities", "contradicts model"),
    ],
)
def test_a_refusal_has_its_status_even_in_a_stream(keyless_server, extra, param, advice):
    with pytest.raises(openai.BadRequestError, match=advice) as refusal:
        keyless_server.sdk.chat.completions.create(**ASKED | {"extra_body": EXTRA | extra}, stream=True)
    assert refusal.value.param == param
