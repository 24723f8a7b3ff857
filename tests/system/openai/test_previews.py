"""Streamed pictures, as the real SDK parses them."""

import base64
import json

import openai
import pytest

from tests.system.openai.support import ENDLESS_DRAWING, PICTURES, files_in

INPUTS = {"num_inference_steps": 9, "seed": 7, "width": 48, "height": 32}


def direct(server, images=(), **inputs):
    """The previews and the result, from Triton's own port."""
    updates = []
    result = server.client.generate("a cat", images, on_update=updates.append, **INPUTS | inputs)
    return [update.image_bytes for update in updates if update.event == "preview"], result


@pytest.mark.parametrize("previews", [0, 1, 3])
@pytest.mark.parametrize("images", [[], PICTURES[:1]], ids=["draw", "edit"])
def test_the_image_routes_stream_previews_and_then_the_same_picture(server, images, previews):
    route, kind = (server.sdk.images.edit, "edit") if images else (server.sdk.images.generate, "generation")
    asked = {"prompt": "a cat", "extra_body": INPUTS} | ({"image": images[0]} if images else {})
    *partial, last = events = list(route(stream=True, partial_images=previews, **asked))

    for event in events:
        type(event).model_validate(event.model_dump())  # the SDK itself checks no field
    assert [event.type for event in partial] == [f"image_{kind}.partial_image"] * previews
    assert [event.partial_image_index for event in partial] == [*range(previews)]
    assert (last.type, {event.size for event in events}) == (f"image_{kind}.completed", {"48x32"})
    expected, result = direct(server, images, previews=previews)
    assert [base64.b64decode(event.b64_json) for event in events] == [*expected, *files_in(route(**asked))]

    usage, text_tokens = last.usage, direct(server)[1].info["usage"]["prompt_tokens"]
    assert (usage.input_tokens, usage.output_tokens) == (result.info["usage"]["prompt_tokens"], 3 * 2)
    assert usage.input_tokens_details.text_tokens == text_tokens
    assert usage.input_tokens_details.image_tokens == usage.input_tokens - text_tokens


def test_every_event_is_named_and_says_which_picture_it_belongs_to(server):
    body = {"prompt": "a cat", "stream": True, "partial_images": 1, "n": 2, **INPUTS}
    blocks = server.call("/v1/images/generations", body)[1].decode().removesuffix("\n\n").split("\n\n")
    files = {0: [], 1: []}
    for name, data in (block.split("\n") for block in blocks if block != ":"):
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        files[event["index"]].append(base64.b64decode(event["b64_json"]))
    for index, sent in files.items():
        previews, result = direct(server, previews=1, seed=7 + index)
        assert sent == [*previews, result.image_bytes]


def test_an_error_ends_a_stream_that_has_begun(server):
    inputs = {**ENDLESS_DRAWING, "timeout_ms": 1000}
    stream = server.sdk.images.generate(prompt="a cat", stream=True, extra_body=inputs)
    with pytest.raises(openai.APIError) as caught:
        list(stream)
    assert caught.value.code == "timeout"


def test_a_chat_streams_previews(server):
    chunks = server.chat("a cat", stream=True, modalities=["image"], previews=3, **INPUTS)
    previews = [chunk.preview for chunk in chunks if hasattr(chunk, "preview")]
    files = (base64.b64encode(file).decode() for file in direct(server, previews=3)[0])
    assert previews == [{"index": i, "url": f"data:image/png;base64,{file}"} for i, file in enumerate(files)]


def test_a_call_that_is_not_streamed_computes_none(server):
    reply = server.sdk.images.generate(prompt="a cat", partial_images=3, extra_body=INPUTS)
    assert reply.info["request"]["previews"] == 0
