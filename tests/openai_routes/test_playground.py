"""The playground in headless Chromium, against a server that has a key."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.openai_routes.support import ENDLESS_DRAWING, KEY, PICTURES, QUICK, data_url, file_in
from tests.support.server import wait_until

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; </p><script>document.title=1</script>'
SHELL_BAIT = "it's $(touch ran) `touch ran` \\n \"é🌙\"\nJSON\ntouch ran\n'''\u202e"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("no browser: put chromium on PATH, or set CHROMIUM to one")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--no-proxy-server"])


@pytest.fixture
def page(browser, server):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
        page.on(
            "request", lambda sent: sent.url.startswith((server.url, "data:")) or problems.append(sent.url)
        )
        page.goto(server.url)
        enter_key(page, KEY)
        expect(page.locator("#status")).to_contain_text("64×64")  # noqa: RUF001
        press(page, "Settings")
        for name, value in {**QUICK, "max_tokens": 8}.items():
            page.fill(f"[name={name}]", str(value))
        yield page
    assert problems == []


def enter_key(page, key):
    page.get_by_placeholder("API key").fill(key)
    press(page, "Connect")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def send(page, verb, prompt):
    """Return the new turn, once it has ended."""
    turn = page.locator(".turn").nth(page.locator(".turn").count())
    page.get_by_label("Prompt", exact=True).fill(prompt)
    press(page.locator("#composer"), verb)
    expect(turn.get_by_role("button", name="Inspect")).to_be_visible()
    return turn


def picture_of(turn):
    image = turn.locator(".frame img")
    assert image.evaluate("image => image.naturalWidth") > 0
    return base64.b64decode(image.get_attribute("src").partition(",")[2])


def test_draw_edit_ask_and_follow_up(page, server):
    drawn = send(page, "Draw", "a cat")
    cat = picture_of(drawn)
    assert cat == server.client.generate("a cat", **QUICK).image_bytes

    press(drawn, "Edit it")
    page.get_by_label("Think").check()
    edited = send(page, "Edit", "bluer")
    expected = server.client.generate("bluer", cat, think=True, max_tokens=8, **QUICK)
    assert picture_of(edited) == expected.image_bytes
    assert edited.locator(".thought p").text_content() == expected.text
    sizes = [f"{span['tokens']} tokens" for span in expected.info["spans"]]
    assert sorted(page.locator("#spans .size").all_text_contents()) == sorted(sizes)
    expect(page.locator("#spans li")).to_have_count(2)  # with the source, and without it
    expect(page.locator("#timings")).to_contain_text(re.compile(r"Denoise[\d.]+ m?s"))

    press(edited, "Ask")
    page.get_by_label("Think").uncheck()
    asked = send(page, "Ask", "what is it?")
    answer = server.client.generate("what is it?", expected.image_bytes, modality="text", max_tokens=8).text
    assert asked.locator(".answer").text_content() == answer != ""

    with page.expect_request("**/chat/completions") as follow_up:
        send(page, "Ask", "why?")
    question, *rest = follow_up.value.post_data_json["messages"]
    assert file_in(question["content"][:1]) == expected.image_bytes
    assert rest == [{"role": "assistant", "content": answer}, {"role": "user", "content": "why?"}]


def test_a_dropped_picture_is_edited_on_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 740})
    files = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
            transfer.items.add(new File(["words"], "<b>.txt", {type: "text/plain"}));
            return transfer;
        }""",
        list(PICTURES[0]),
    )
    page.dispatch_event("main", "drop", {"dataTransfer": files})
    expect(page.locator("#composer-error")).to_contain_text("<b>.txt is not")
    turn = send(page, "Edit", "w" * 200)
    assert turn.locator(".sources img").get_attribute("src") == data_url(PICTURES[0])
    assert picture_of(turn) == server.client.generate("w" * 200, PICTURES[0], **QUICK).image_bytes
    for selector in ("html", "#thread", "#inspector"):
        assert page.locator(selector).evaluate("node => node.scrollWidth - node.clientWidth") == 0


def test_cancel_stops_the_work(page, server):
    before = server.ended("cancelled")
    page.fill("[name=num_inference_steps]", str(ENDLESS_DRAWING["num_inference_steps"]))
    page.locator("#examples button").first.click()
    expect(page.locator(".state")).to_contain_text(re.compile(r"step \d+ of 999999"))
    press(page, "Cancel")
    expect(page.locator(".state")).to_have_text("Cancelled")
    wait_until(lambda: server.ended("cancelled") == before + 1, what="a cancellation")
    server.wait_until_idle()
    expect(page.get_by_role("button", name="Draw", exact=True)).to_be_enabled()


def test_markup_stays_text(page):
    drawn = send(page, "Draw", MARKUP)
    assert drawn.locator(".prompt").text_content() == MARKUP
    press(drawn, "Continue")
    expect(page.locator("#context")).to_contain_text(MARKUP)

    # Random weights cannot be made to say it, so this reply is the test's own.
    chunks = [{"choices": [{"delta": {key: MARKUP}}]} for key in ("reasoning_content", "content")]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in [*chunks, {"error": {"message": MARKUP}}])
    page.route(
        "**/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream")
    )
    page.get_by_label("Text", exact=True).check()
    asked = send(page, "Ask", MARKUP)
    for part in (".thought p", ".answer", ".error"):
        assert asked.locator(part).text_content() == MARKUP
    assert page.locator("img[src=x], .turn b, body script, #code *").count() == 0
    assert page.title() == "triton-omni playground"


def test_the_copied_request_runs_and_gives_the_same_picture(page, tmp_path):
    def run_copy(language, command):
        page.get_by_label(language, exact=True).check()
        press(page, "Copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        code = page.evaluate("navigator.clipboard.readText()")
        assert KEY[:7] not in code
        env = {"PATH": os.environ["PATH"], "TRITON_OMNI_API_KEY": KEY}
        return subprocess.check_output(command, input=code.encode(), cwd=tmp_path, env=env, timeout=100)

    page.fill("[name=seed]", "")
    page.get_by_label("Think").check()
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": PICTURES[0]})
    expected = picture_of(send(page, "Edit", SHELL_BAIT))

    completion = json.loads(run_copy("curl", ["bash"]))
    assert completion["info"]["request"]["text_input"] == SHELL_BAIT
    assert file_in(completion["choices"][0]["message"]["content"]) == expected
    run_copy("Python", [sys.executable])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [expected]


def test_a_wrong_key_is_asked_for_again(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
        enter_key(page, "wrong")
        expect(page.get_by_text("refused that key")).to_be_visible()
        expect(page.locator("#send")).to_be_disabled()
        enter_key(page, KEY)
        expect(page.locator("#send")).to_be_enabled()
