"""What a user does in the playground while the server is ready, in headless Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support import small
from tests.support.server import wait_until
from tests.system.openai.playground.user import (
    CHAT,
    ENDLESS,
    SETTINGS,
    attach,
    begin,
    begin_endless,
    chunks_of,
    ended,
    files_shown,
    image_of,
    next_turn,
    overflow,
    picture_of,
    press,
    reply_with,
    rows_of,
    run_copy,
    save,
    send,
    set_steps,
    watch_pictures,
)
from tests.system.openai.support import (
    PICTURES,
    file_in,
    picture_part,
)
from triton_omni.tools.demo.scoring import picture_fault

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; </p><script>document.title=1</script>'
SHELL_BAIT = 'it\'s $(touch ran) `touch ran` \\n "é🌙"\nJSON\ntouch ran\n\'\'\'\u202e "url":"data:,AAAA"'


def test_a_follow_up_uses_the_last_result_unless_it_is_removed(page, server):
    drawn = send(page, "Draw", "a red circle")
    circle = picture_of(drawn)
    assert circle == server.client.generate("a red circle", **SETTINGS).image_bytes
    expect(drawn.locator(".state")).to_contain_text("seed 7")
    assert files_shown(page.locator("#context")) == [circle]

    edited = send(page, "Edit", "make it green")
    expected = server.client.generate("make it green", circle, **SETTINGS)
    assert picture_of(edited) == expected.image_bytes
    assert picture_fault(image_of(edited), "green", "circle", image_of(drawn)) is None
    sizes = [f"{span['tokens']} tokens" for span in expected.info["spans"]]
    assert sorted(page.locator("#spans .size").all_text_contents()) == sorted(sizes)
    expect(page.locator("#spans li")).to_have_count(2)  # with the source, and without it
    expect(page.locator("#timings")).to_contain_text(re.compile(r"Denoise[\d.]+ m?s"))

    page.get_by_label("Text", exact=True).check()
    press(page, "New picture")
    expect(page.locator("#send")).to_have_text("Draw")
    expect(page.locator("#prompt")).to_be_focused()
    expect(page.locator("#context")).to_have_text("Uses no picture and no earlier turn")
    page.get_by_label("Think").check()
    thought = send(page, "Draw", "a square the color of grass")
    expected = server.client.generate("a square the color of grass", think=True, **SETTINGS)
    assert picture_of(thought) == expected.image_bytes
    assert "green" in thought.locator(".thought p").text_content()

    press(drawn, "Edit it")
    assert files_shown(page.locator("#context")) == [circle]


def test_a_question_goes_on_from_the_last_until_a_picture_is_added(page, server):
    circle = picture_of(send(page, "Draw", "a red circle"))
    expect(send(page, "Ask", "what color is the circle?").locator(".answer")).to_have_text("red")
    expect(page.locator("#context")).to_contain_text("1 exchange, up to “what color is the circle?”")
    with page.expect_request(CHAT) as follow_up:
        asked = send(page, "Ask", "what shape is this?")
    question, answer, _ = follow_up.value.post_data_json["messages"]
    assert (file_in(question["content"][:1]), answer["content"]) == (circle, "red")
    expect(asked.locator(".answer")).to_have_text("a circle")
    scope = follow_up.value.post_data_json["prompt_cache_key"]
    assert re.fullmatch("[0-9a-f]{32}", scope)
    expect(page.locator("#code")).not_to_contain_text(scope)

    square = server.client.generate("a blue square", **SETTINGS).image_bytes
    attach(page, "square.png", square)
    assert files_shown(page.locator("#context")) == [square]
    expect(page.locator("#context")).not_to_contain_text("exchange")
    expect(send(page, "Ask", "what color is the square?").locator(".answer")).to_have_text("blue")


def test_a_long_picture_chat_goes_on_at_any_size(page):
    for name in "abc":
        attach(page, name, PICTURES[0])
    first = send(page, "Edit", "make it blue")
    expect(first.locator(".dropped")).to_be_hidden()
    expect(first.locator(".state")).not_to_contain_text("drawn")
    press(first, "Continue")
    attach(page, "d", PICTURES[1])
    page.fill("[name=width]", "150")
    page.fill("[name=height]", "75")
    turn = send(page, "Edit", "make it green")
    expect(turn.locator(".dropped")).to_have_text("To make room, the server left out 2 earlier pictures.")
    assert image_of(turn).size == (150, 75)
    expect(turn.locator(".state")).to_contain_text("drawn at 64\N{MULTIPLICATION SIGN}32")


def test_a_double_click_acts_once(page):
    page.fill("#prompt", "a red circle")
    set_steps(page, 20)
    page.locator("#send").dblclick(delay=30)
    assert picture_fault(image_of(ended(page.locator(".turn"))), "red", "circle") is None
    expect(page.locator(".turn")).to_have_count(1)

    page.get_by_label("Think").dblclick(delay=30)
    expect(page.get_by_label("Think")).to_be_checked()
    page.locator("#show-settings").dblclick(delay=30)
    expect(page.locator("#settings")).to_be_hidden()

    # Each time, another picture's cross moves under the pointer, and at last the result's would.
    page.fill("#prompt", "my draft")
    for name in "abc":
        attach(page, name, PICTURES[0])
    page.get_by_label("Remove a").dblclick(delay=30)
    expect(page.locator("#context img")).to_have_count(2)
    expect(page.locator("#prompt")).to_be_focused()
    page.get_by_label("Remove b").focus()
    for _ in range(2):  # the key is held down
        page.keyboard.down("Enter")
    expect(page.locator("#context img")).to_have_count(1)
    expect(page.locator(".turn")).to_have_count(1)

    page.locator(".turn .prompt").dblclick()
    assert page.evaluate("getSelection().toString()").strip() in ("a", "red", "circle")


def test_the_timings_add_up_to_the_total(page):
    totals = []

    def note_total(route, **phases):
        *chunks, last = chunks_of(route)
        last["info"]["timings_ms"] |= phases
        totals.append(last["info"]["timings_ms"]["total"])
        reply_with(route, [*chunks, last])

    def rows():
        rows = rows_of(page.locator("#timings"))
        rounding = sum(5 if abs(ms) >= 1000 else 0.5 for ms in rows.values())
        assert sum(rows.values()) == pytest.approx(totals[-1], abs=rounding)
        return rows

    page.route(CHAT, note_total, times=1)
    attach(page, "photo.jpg", small.as_file(small.noise_image(size=(1400, 1000)), "JPEG"))
    send(page, "Edit", "make it blue")
    assert {"Read input", "Previews", "Denoise"} < rows().keys()

    page.route(CHAT, lambda route: note_total(route, prefill=900, decode=800, total=1200), times=1)
    send(page, "Ask", "what shape is this?")
    assert rows()["Overlap"] <= -500


def test_cancel_stops_the_work(page, server):
    before = server.ended("cancelled")
    for stop in (lambda: press(page, "Cancel"), lambda: page.keyboard.press("Escape")):
        turn = begin_endless(page)
        turn.get_by_role("button", name="Cancel").focus()
        stop()
        expect(turn.locator(".state")).to_have_text("Cancelled")
        expect(page.locator("#prompt")).to_be_focused()
    wait_until(lambda: server.ended("cancelled") == before + 2, what="two cancellations")
    server.wait_until_idle()
    expect(page.locator("#send")).to_be_enabled()


def test_no_button_throws_the_draft_away(page):
    cancelled = begin_endless(page, prompt="a blue square")
    press(page, "Cancel")
    page.fill("#prompt", "my draft")
    attach(page, "mine.png", PICTURES[0])

    def assert_kept(text="my draft"):
        expect(page.locator("#prompt")).to_have_value(text)
        assert PICTURES[0] in files_shown(page.locator("#context"))

    drawn, example = next_turn(page), page.get_by_role("button", name="Draw a red circle")
    example.click()
    assert picture_fault(image_of(ended(drawn)), "red", "circle") is None
    expect(example).to_be_focused()
    assert_kept()
    again = next_turn(page)
    press(cancelled, "Try again")
    assert picture_fault(image_of(ended(again)), "blue", "square") is None
    assert_kept()
    for name in ("Continue", "Edit it", "Ask"):
        press(drawn, name)
        assert_kept()
    press(cancelled, "Revise")
    assert_kept("my draft\na blue square")


def test_an_example_on_ones_own_picture_hands_on_its_result(page):
    page.fill("#prompt", "my draft")
    attach(page, "mine.png", PICTURES[0])
    edited = next_turn(page)
    press(page, "Edit make it blue")
    assert files_shown(ended(edited).locator(".sources")) == [PICTURES[0]]
    assert files_shown(page.locator("#context")) == [picture_of(edited)]

    press(edited, "Continue")
    asked = next_turn(page)
    press(page, "Ask what shape is this?")
    ended(asked)
    expect(page.locator("#context")).to_contain_text("2 exchanges")
    expect(page.locator("#prompt")).to_have_value("my draft")


def test_a_result_of_1024_pixels_fits_and_is_kept_saved_and_edited(page):
    large = small.as_file(small.noise_image(size=(1024, 1024)))

    def enlarge(route):
        """The demo model draws at most 64 pixels, so a stand-in of 3 MB replaces its picture."""
        *chunks, picture, last = chunks_of(route)
        picture["choices"][0]["delta"]["content"] = [picture_part(large)]
        last["info"]["request"] |= {"width": 1024, "height": 1024}
        reply_with(route, [*chunks, picture, last])

    page.route(CHAT, enlarge, times=1)
    turn = send(page, "Draw", "a red circle")
    press(page, "Settings")
    for width in (320, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        expect(turn.get_by_role("link", name="Save")).to_be_in_viewport()
        box = turn.locator(".frame img").bounding_box()
        assert 256 < box["width"] == pytest.approx(box["height"], abs=1)
        assert overflow(page) == {0}
    assert save(page, turn).path().read_bytes() == large
    page.reload()
    assert picture_of(turn) == large
    edited = send(page, "Edit", "make it blue")
    assert files_shown(edited.locator(".sources")) == [large]
    assert image_of(edited).size == (64, 64)
    assert len(page.locator("#code").text_content()) < 2000


def test_a_finishing_request_leaves_the_reader_where_they_are(page):
    page.set_viewport_size({"width": 1280, "height": 600})
    first = send(page, "Draw", "a red circle")
    second = send(page, "Edit", "make it green")
    expect(second.locator(".actions")).to_be_in_viewport(ratio=1)
    held = []
    page.route(CHAT, lambda route: held.append(route))
    last = begin(page, "Edit", "make it blue")
    expect(last.locator(".actions")).to_be_in_viewport(ratio=1)
    first.get_by_role("button", name="Inspect").click()
    top = page.locator("#thread").evaluate("thread => thread.scrollTop")
    wait_until(lambda: page.title() and held)  # Playwright runs a handler only during a call
    held[0].continue_()
    picture_of(ended(last))
    expect(first).to_be_in_viewport()
    expect(last).not_to_be_in_viewport()
    assert page.locator("#thread").evaluate("thread => thread.scrollTop") == top
    expect(page.locator("#code")).to_contain_text("a red circle")


def test_each_picture_is_saved_under_its_own_name(page):
    turns = [send(page, "Draw", "a red circle"), *(send(page, "Edit", "make it green") for _ in range(2))]
    downloads = [save(page, turn) for turn in turns]
    assert [download.path().read_bytes() for download in downloads] == list(map(picture_of, turns))
    assert len({download.suggested_filename for download in downloads}) == 3
    assert re.fullmatch(r"bagel-a-red-circle-\w+\.png", downloads[0].suggested_filename)


def test_the_picture_is_shown_as_it_forms(page, server):
    shown, updates = watch_pictures(page), []
    set_steps(page, 30)
    final = picture_of(send(page, "Draw", "a red circle"))
    server.client.generate(
        "a red circle", num_inference_steps=30, seed=7, previews=3, on_update=updates.append
    )
    previews = [update.image_bytes for update in updates if update.event == "preview"]
    *forming, last = shown()
    assert last == ("a red circle", final)
    # On a busy machine the server may skip one that is out of date.
    assert [] != forming == [("Preview", file) for file in previews if ("Preview", file) in forming]
    expect(page.locator("#code")).not_to_contain_text("previews")


def test_an_adapter_is_offered_if_the_server_has_one(page, server):
    choice, strength = page.locator("[name=lora]"), page.locator("[name=lora_scale]")
    expect(choice.locator("option")).to_have_text(["none", "grain"])
    expect(strength).to_be_hidden()
    choice.select_option("grain")
    strength.fill("0.5")
    adapted = send(page, "Draw", "a red circle")
    expect(adapted.locator(".state")).to_contain_text("adapter grain")
    expected = server.client.generate("a red circle", lora="grain", lora_scale=0.5, **SETTINGS)
    assert picture_of(adapted) == expected.image_bytes
    choice.select_option("none")
    press(page, "Remove the result")
    plain = server.client.generate("a red circle", **SETTINGS)
    assert picture_of(send(page, "Draw", "a red circle")) == plain.image_bytes != expected.image_bytes

    cards = [card for card in json.loads(server.call("/v1/models")[1])["data"] if not card["parent"]]
    page.route("**/models", lambda route: route.fulfill(json={"data": cards}))
    expect(choice).to_be_hidden()


def test_the_place_in_the_queue_is_shown(page, server):
    set_steps(page, ENDLESS)
    with server.busy_drawing(2):
        expect(begin(page, "Draw", "a red circle").locator(".state")).to_have_text("Queued behind 2 pictures")
        press(page, "Cancel")
    server.wait_until_idle()


def test_markup_stays_text(page):
    attach(page, MARKUP.replace("/", ""), PICTURES[0])
    drawn = send(page, "Edit", MARKUP)
    assert drawn.locator(".prompt").text_content() == MARKUP
    press(drawn, "Continue")
    expect(page.locator("#context")).to_contain_text(MARKUP)

    # The model cannot be made to say it, so this reply is the test's own.
    chunks = [{"choices": [{"delta": {key: MARKUP}}]} for key in ("reasoning_content", "content")]
    error = {"code": "stage_failed", "message": MARKUP}
    page.route(CHAT, lambda route: reply_with(route, [*chunks, {"error": error}]))
    asked = send(page, "Ask", MARKUP)
    for part in (".thought p", ".answer", ".cause p"):
        assert asked.locator(part).text_content() == MARKUP
    assert page.locator("img[src=x], .turn b, #context b, body script, #code *").count() == 0
    assert page.title() == "triton-omni playground"


def test_the_copied_request_runs_and_saves_the_same_picture(page, tmp_path):
    page.fill("[name=seed]", "")
    page.fill("[name=max_tokens]", "8")
    page.get_by_label("Think").check()
    attach(page, "a.png", PICTURES[0])
    expected = picture_of(send(page, "Edit", SHELL_BAIT))

    printed, (reply, picture) = run_copy(page, "curl", tmp_path)
    assert (json.loads(reply)["info"]["request"]["text_input"], picture) == (SHELL_BAIT, expected)
    assert (printed, run_copy(page, "Python", tmp_path)) == ("", ("", [expected]))
