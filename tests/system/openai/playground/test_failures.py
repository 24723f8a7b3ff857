"""What the playground tells a user to change when a request is refused or fails."""

import json

from playwright.sync_api import expect

from tests.system.openai.playground.user import (
    CHAT,
    ENDLESS,
    attach,
    begin,
    choose,
    ended,
    next_turn,
    press,
    send,
)
from tests.system.openai.support import PICTURES, data_url

CROSS = "\N{MULTIPLICATION SIGN}"
TOO_MUCH = "This is more than the server can take at once. Press Revise, and "
WORDS = "a b " * 2100  # a few more tokens than the demo model's context holds


def advice_of(turn):
    return ended(turn).locator(".error").text_content()


def test_a_setting_that_is_out_of_range_is_caught_in_the_form(page):
    page.locator("[name=lora]").select_option("grain")
    choose(page, "Interleaved")
    page.fill("#prompt", "a red circle")
    for name, value, advice in [
        ("width", "4097", "Width to a whole number from 16 to 4,096"),
        ("height", "15", "Height to a whole number from 16 to 4,096"),
        ("num_inference_steps", str(ENDLESS + 1), f"Steps to a whole number from 2 to {ENDLESS:,}"),
        ("cfg_text_scale", "-1", "Guidance to a number from 0 to 1,000"),
        ("seed", "0.5", "Seed to a whole number from 0 to 9,007,199,254,740,991"),
        ("temperature", "1e", "Temperature to a number from 0 to 1,000"),
        ("max_tokens", "0", "Max tokens to a whole number from 1 to 2,147,483,647"),
        ("lora_scale", "101", "Strength to a number from -100 to 100"),
        ("max_pictures", "0", "Max pictures to a whole number from 1 to 2,147,483,647"),
    ]:
        field = page.locator(f"[name={name}]")
        field.clear()
        field.press_sequentially(value)
        page.locator("#show-settings").dispatch_event("click")
        page.press("#prompt", "Enter")
        expect(page.locator("#composer-error")).to_have_text(f"Set {advice}, or leave it empty.")
        expect(field).to_be_focused()
        field.clear()
    expect(page.locator("#composer-error")).to_be_hidden()
    assert (page.locator(".turn").count(), page.input_value("#prompt")) == (0, "a red circle")


def test_a_request_that_is_too_large_says_what_to_leave_out(page):
    assert advice_of(begin(page, "Ask", WORDS)) == TOO_MUCH + "shorten the prompt."
    page.fill("[name=max_tokens]", "1")
    send(page, "Ask", WORDS[:4000])
    advice = advice_of(begin(page, "Ask", WORDS[:4400]))
    assert advice == TOO_MUCH + f"remove the exchanges with {CROSS} or shorten the prompt."

    press(page, "New picture")
    page.fill("[name=negative_prompt]", WORDS)
    advice = advice_of(begin(page, "Draw", "a red circle"))
    assert advice == "Negative prompt is too long. In Settings, shorten it, then press Try again."
    page.fill("[name=negative_prompt]", "")

    for name in "abc":
        attach(page, name, PICTURES[0])
    press(send(page, "Edit", "make it blue"), "Continue")
    assert advice_of(begin(page, "Ask", "what shape is this?")) == (
        f"This uses 4 pictures, and the server takes 3. Press Revise, and remove the exchanges with {CROSS}."
    )


def test_a_server_that_cannot_serve_it_says_what_to_do(page, server):
    with server.busy_drawing(3):
        turn = begin(page, "Draw", "a red circle")
        assert (
            advice_of(turn) == "The server is busy with other requests. Wait a moment, then press Try again."
        )
    expect(turn.locator(".cause p")).to_contain_text("max_image_requests")
    server.wait_until_idle()

    def sending(**fields):
        """The server's refusal is its own. These stand for limits that differ from what the page was told."""
        return lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    for handle, advice in [
        (sending(num_inference_steps=ENDLESS + 1), f"In Settings, set Steps to {ENDLESS:,} or fewer, then"),
        (sending(mask=data_url(PICTURES[0])), "The server cannot use this mask."),
        (sending(lora="gone"), "In Settings, choose another Adapter, then"),
        (
            sending(timeout_ms=50, num_inference_steps=ENDLESS),
            "It took longer than the server allows. In Settings, lower Steps, Width, or Height, then",
        ),
        (lambda route: route.continue_(headers={"Authorization": "Bearer old"}), "needs its API key"),
        (lambda route: route.fulfill(status=413, body="a proxy's page"), TOO_MUCH),
        (lambda route: route.fulfill(status=502, body="a proxy's page"), "your request is not at fault"),
        (lambda route: route.abort(), "The connection to the server failed."),
    ]:
        page.route(CHAT, handle, times=1)
        again = next_turn(page)
        press(turn, "Try again")
        assert advice in advice_of(again)
        turn = again
    server.wait_until_idle()
