"""Where an answer or a thought ends."""

import pytest

from tests.support import reference
from triton_omni import Pipeline

CHAT = {**reference.request("chat"), "max_tokens": 20}
CHAT_TEXT = reference.CASES["chat"]["expected"]["text"][:20]


@pytest.fixture(scope="module")
def pipeline():
    with Pipeline(reference.CHECKPOINT, dtype="float32") as pipeline:
        yield pipeline


def test_stop_ends_an_answer(pipeline):
    result = pipeline.generate(**CHAT, stop=["never", "1Z7"])
    assert result.text == CHAT_TEXT.partition("1Z7")[0] != CHAT_TEXT
    assert result.info["finish_reason"] == "stop"
    assert result.info["usage"]["completion_tokens"] == len(result.text) + 3


def test_ignore_eos_decodes_past_the_end(pipeline):
    inputs = {**reference.request("think_to_image"), "num_inference_steps": 2}
    ended, going_on = (pipeline.generate(**inputs, ignore_eos=x) for x in (False, True))
    assert (ended.info["finish_reason"], going_on.info["finish_reason"]) == ("stop", "length")
    assert going_on.text.startswith(ended.text + "<|im_end|>")
    assert going_on.info["usage"]["completion_tokens"] == 40


def test_sampled_decoding_goes_on_past_a_trigger_as_if_unbroken(pipeline):
    inputs = {"think": True, "temperature": 1.0, "max_tokens": 16, "seed": 3, "ignore_eos": True}
    inputs |= {"width": 32, "height": 32, "num_inference_steps": 2}
    whole = pipeline.generate("a car", **inputs).text
    inputs["kv_transfer_token"] = trigger = next(letter for letter in whole if letter.isdigit())
    stopped, continued = (
        pipeline.generate("a car", **inputs, stop_after_transfer=stop) for stop in (True, False)
    )
    assert stopped.text == whole[: whole.index(trigger) + 1] != whole
    assert continued.text == whole
    assert continued.image_bytes == stopped.image_bytes
