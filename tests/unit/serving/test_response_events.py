"""The events of a response, for answers that random weights never give."""

import asyncio
import json

import numpy as np
import pytest

from tests.support import small
from tests.support.responses import final_response, typed
from triton_omni.api.result import Result, Update
from triton_omni.serving.openai.routes.responses import reading
from triton_omni.serving.openai.routes.responses.rendering import Renderer
from triton_omni.serving.openai.wire.errors import unavailable
from triton_omni.settings import Settings

FILE = small.as_file(small.noise_image())
THINK = {"reasoning": {"effort": "low"}}


def text(*tokens):
    entries = [{"token": x, "logprob": -1.0, "bytes": list(x.encode()), "top_logprobs": []} for x in tokens]
    return Update("text", "".join(tokens), logprobs=tuple(entries))


def stream(updates, ending, **fields):
    """`ending` is a finish reason, or an error."""
    renderer = Renderer(reading.read({"input": "hi", **fields}, Settings()))
    usage = {"prompt_tokens": 4, "completion_tokens": sum(len(update.logprobs) for update in updates)}
    info = {"finish_reason": ending, "usage": usage, "cached_tokens": 0}

    async def events():
        for update in Update("queued"), *updates:
            yield 0, update
        if isinstance(ending, str):
            yield 0, Result("".join(update.text for update in updates), FILE, np.zeros(0), info)

    async def collect():  # each as it is when it is sent
        return [json.loads(json.dumps(chunk)) async for chunk in renderer.chunks(events()) if chunk]

    return asyncio.run(collect()) + ([] if isinstance(ending, str) else renderer.failure(ending))


@pytest.mark.parametrize(("summary", "holder"), [(None, "content"), ("auto", "summary")])
def test_a_thought_is_an_item_of_its_own_and_keeps_its_tokens_out_of_the_message(summary, holder):
    updates = [text("<th", "ink>"), text("hm", "</", "think>", "\n", "It"), text(" is")]
    response = final_response(stream(updates, "stop", reasoning={"effort": "low", "summary": summary}))
    thought, message = response.output
    assert (getattr(thought, holder)[0].text, response.output_text) == ("hm", "It is")
    assert [entry.token for entry in message.content[0].logprobs] == ["It", " is"]
    assert [response.status, thought.status, message.status] == ["completed"] * 3


@pytest.mark.parametrize(
    ("updates", "ending", "fields", "status", "items"),
    [
        ([], "stop", {}, "completed", ["message completed"]),
        ([text("<think>", "hm")], "length", THINK, "incomplete", ["reasoning incomplete"]),
        (
            [Update("step"), text("<think>", "hm"), Update("preview", image_bytes=FILE), text("m")],
            "length",
            {**THINK, "model": "bagel-image", "stop_after_transfer": False},
            "completed",
            ["reasoning incomplete", "image_generation_call completed"],
        ),
        (
            [text("a"), Update("step"), Update("image", image_bytes=FILE)] * 2,
            "length",
            {"model": "bagel-interleaved"},
            "incomplete",
            ["message completed", "image_generation_call completed"] * 2,
        ),
    ],
    ids=["empty", "cut in its thought", "a thought beside a picture", "at the most pictures"],
)
def test_how_a_response_ends(updates, ending, fields, status, items):
    response = final_response(stream(updates, ending, **fields))
    assert (response.status, [f"{item.type} {item.status}" for item in response.output]) == (status, items)


def test_a_failed_response_has_what_was_said():
    *_, error, failed = typed(stream([text("It")], unavailable("Triton is restarting")))
    assert error.message == failed.response.error.message == "Triton is restarting"
    assert (failed.response.output_text, failed.response.output[0].status) == ("It", "incomplete")
