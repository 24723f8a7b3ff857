"""What a user does in the playground while the server is ready, in headless Chromium."""

import io
import json
import os
import re
import subprocess
import sys

import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import small
from tests.support.server import suspended, wait_until
from tests.system.openai.playground.user import (
    ENDLESS,
    SETTINGS,
    add,
    attach,
    begin,
    begin_endless,
    drop,
    ended,
    files_shown,
    image_of,
    next_turn,
    overflow,
    picture_of,
    press,
    reply_with,
    save,
    send,
    set_steps,
    watch_pictures,
)
from tests.system.openai.support import (
    KEY,
    PICTURES,
    file_in,
    picture_part,
)
from triton_omni.tools.demo.scoring import picture_fault

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; </p><script>document.title=1</script>'
SHELL_BAIT = 'it\'s $(touch ran) `touch ran` \\n "é🌙"\nJSON\ntouch ran\n\'\'\'\u202e "url":"data:,AAAA"'
CHAT = "**/chat/completions"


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

    press(page, "Remove the result")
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


def test_a_double_click_draws_one_picture(page):
    page.fill("#prompt", "a red circle")
    set_steps(page, 20)
    page.locator("#send").dblclick(delay=30)
    assert picture_fault(image_of(ended(page.locator(".turn"))), "red", "circle") is None
    expect(page.locator(".turn")).to_have_count(1)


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
    edited = next_turn(page)
    press(page, "Edit make it blue")
    assert files_shown(ended(edited).locator(".sources")) == [PICTURES[0]]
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


def test_a_bad_file_is_named_as_it_is_added(page):
    for name, file, words in [
        ("fake.png", b"only words", "is not a PNG"),
        ("empty.png", b"", "is not a PNG"),
        ("short.png", PICTURES[0][:2000], "is damaged"),
        ("heavy.png", PICTURES[0].ljust(4_000_001), "has 4,000,001 bytes, and the server takes 4,000,000"),
        ("wide.png", small.as_file(Image.new("1", (2001, 1000))), "has 2,001,000 pixels"),
    ]:
        add(page, {name: file})
        expect(page.locator("#composer-error")).to_contain_text(f"{name} {words}")
        expect(page.locator("#context")).to_be_hidden()
    add(page, {f"{index}.png": PICTURES[0] for index in range(4)})
    expect(page.locator("#composer-error")).to_have_text("3.png is one too many: a request takes 3 pictures.")
    expect(page.locator("#context img")).to_have_count(3)


def test_a_file_that_only_the_server_can_judge_is_named_too_and_spoils_nothing(page):
    attach(page, "scan.tiff", b"II*\0 and no more")
    expect(send(page, "Edit", "make it blue").locator(".error")).to_contain_text(re.compile(r"^scan\.tiff "))
    drawn = next_turn(page)
    press(page, "Draw a red circle")
    ended(drawn)
    edited = next_turn(page)
    press(page, "Edit make it blue")
    assert picture_fault(image_of(ended(edited)), "blue", "circle") is None


def test_every_format_of_the_server_can_be_added_even_if_it_cannot_be_shown(page, server):
    pillow_heif.register_heif_opener()
    for formats, opaque in [(("WEBP", "GIF", "BMP"), []), (("AVIF", "TIFF", "HEIF"), ["a.TIFF", "a.HEIF"])]:
        files = {f"a.{name}": small.as_file(small.noise_image(), name) for name in formats}
        add(page, files)
        expect(page.locator("#context .chip button[aria-label^='Remove a.']")).to_have_count(3)
        expect(page.locator("#context .file")).to_have_text(opaque)
        expected = server.client.generate("make it blue", files.values(), **SETTINGS)
        assert picture_of(send(page, "Edit", "make it blue")) == expected.image_bytes


def test_dropping_and_pasting_on_a_narrow_phone(page, server):
    page.set_viewport_size({"width": 320, "height": 640})
    drop(page, {"no-extension": PICTURES[1], "<b>.txt": b"words"})
    expect(page.locator("#composer-error")).to_contain_text("<b>.txt is not")
    page.evaluate(
        """bytes => navigator.clipboard.write(
            [new ClipboardItem({"image/png": new Blob([new Uint8Array(bytes)], {type: "image/png"})})])""",
        list(PICTURES[0]),
    )
    page.press("#prompt", "Control+v")
    expect(page.locator("#context img")).to_have_count(2)
    dropped, pasted = files_shown(page.locator("#context"))
    assert dropped == PICTURES[1]
    assert Image.open(io.BytesIO(pasted)).convert("RGB").tobytes() == small.noise_image(1).tobytes()
    turn = send(page, "Edit", "w" * 200)
    assert picture_of(turn) == server.client.generate("w" * 200, [dropped, pasted], **SETTINGS).image_bytes
    assert overflow(page) == {0}


def test_a_result_of_1024_pixels_fits_and_is_kept_saved_and_edited(page):
    large = small.as_file(small.noise_image(size=(1024, 1024)))

    def enlarge(route):
        """The demo model draws at most 64 pixels, so a stand-in of 3 MB replaces its picture."""
        *chunks, picture, last = map(
            json.loads, re.findall(r"^data: (\{.*)", route.fetch().text(), re.MULTILINE)
        )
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


def test_too_many_steps_are_caught_in_the_form(page):
    set_steps(page, ENDLESS + 1)
    press(page, "Settings")
    begin(page, "Draw", "a red circle")
    steps = page.locator("[name=num_inference_steps]")
    expect(steps).to_be_focused()
    assert str(ENDLESS) in steps.evaluate("input => input.validationMessage")
    assert (page.locator(".turn").count(), page.input_value("#prompt")) == (0, "a red circle")


def test_a_finishing_request_leaves_the_reader_where_they_are(page, server):
    page.set_viewport_size({"width": 1280, "height": 600})
    first = send(page, "Draw", "a red circle")
    second = send(page, "Edit", "make it green")
    expect(second.locator(".actions")).to_be_in_viewport(ratio=1)
    with suspended(server.stub("bagel_dit")):
        last = begin(page, "Edit", "make it blue")
        expect(last.locator(".actions")).to_be_in_viewport(ratio=1)
        first.get_by_role("button", name="Inspect").click()
        top = page.locator("#thread").evaluate("thread => thread.scrollTop")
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
    page.route(CHAT, lambda route: reply_with(route, [*chunks, {"error": {"message": MARKUP}}]))
    asked = send(page, "Ask", MARKUP)
    for part in (".thought p", ".answer", ".error"):
        assert asked.locator(part).text_content() == MARKUP
    assert page.locator("img[src=x], .turn b, #context b, body script, #code *").count() == 0
    assert page.title() == "triton-omni playground"


def test_the_copied_request_runs_and_saves_the_same_picture(page, tmp_path):
    def run_copy(language, command):
        page.get_by_label(language, exact=True).check()
        press(page, "Copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        code = page.evaluate("navigator.clipboard.readText()")
        assert KEY[:7] not in code
        (folder := tmp_path / language).mkdir()
        env = {"PATH": os.environ["PATH"], "TRITON_OMNI_API_KEY": KEY}
        assert subprocess.check_output(command, input=code.encode(), cwd=folder, env=env, timeout=100) == b""
        return [path.read_bytes() for path in sorted(folder.iterdir())]

    page.fill("[name=seed]", "")
    page.fill("[name=max_tokens]", "8")
    page.get_by_label("Think").check()
    attach(page, "a.png", PICTURES[0])
    expected = picture_of(send(page, "Edit", SHELL_BAIT))

    reply, picture = run_copy("curl", ["bash"])
    assert (json.loads(reply)["info"]["request"]["text_input"], picture) == (SHELL_BAIT, expected)
    assert run_copy("Python", [sys.executable]) == [expected]
