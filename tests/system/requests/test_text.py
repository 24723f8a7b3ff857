"""Text answers through a server."""

import pytest

from tests.integration.coordinator.test_overlap import CRITERIA
from tests.support import reference
from tests.support.calls import Call
from tests.support.server import wait_until
from tests.support.workload import transfer_modes

CHAT = {**reference.request("chat"), "max_tokens": 20}
CHAT_TEXT = reference.CASES["chat"]["expected"]["text"][:20]


def test_stop_ends_an_answer(reference_server):
    result = reference_server.client.generate(**CHAT, stop=["never", "1Z7"])
    assert result.text == CHAT_TEXT.partition("1Z7")[0] != CHAT_TEXT
    assert result.info["finish_reason"] == "stop"
    assert result.info["usage"]["completion_tokens"] == len(result.text) + 3


def test_ignore_eos_decodes_past_the_end(reference_server):
    inputs = {**reference.request("think_to_image"), "num_inference_steps": 2}
    ended, going_on = (reference_server.client.generate(**inputs, ignore_eos=x) for x in (False, True))
    assert (ended.info["finish_reason"], going_on.info["finish_reason"]) == ("stop", "length")
    assert going_on.text.startswith(ended.text + "<|im_end|>")
    assert going_on.info["usage"]["completion_tokens"] == 40


def test_sampled_decoding_goes_on_past_a_trigger_as_if_unbroken(reference_server):
    inputs = {"think": True, "temperature": 1.0, "max_tokens": 16, "seed": 3, "ignore_eos": True}
    inputs |= {"width": 32, "height": 32, "num_inference_steps": 2}
    whole = reference_server.client.generate("a car", **inputs).text
    inputs["kv_transfer_token"] = trigger = next(letter for letter in whole if letter.isdigit())
    stopped, continued = (
        reference_server.client.generate("a car", **inputs, stop_after_transfer=stop)
        for stop in (True, False)
    )
    assert stopped.text == whole[: whole.index(trigger) + 1] != whole
    assert continued.text == whole
    assert continued.image_bytes == stopped.image_bytes


@pytest.mark.parametrize("criteria", CRITERIA)
def test_a_stream_has_text_after_its_first_step(small_server, trigger, criteria):
    inputs = {**transfer_modes(trigger)[f"{criteria}_continue"], "max_tokens": 3000}
    call = Call(small_server, "sse", inputs).wait_for("step")
    wait_until(lambda: call.done() or "text" in call.events[call.events.index("step") :])
    call.cancel()
    assert "text" in call.events[call.events.index("step") :]
    small_server.wait_until_idle()
