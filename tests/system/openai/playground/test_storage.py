"""What the playground keeps in the browser: across reloads, tabs and releases, and when there is no room."""

import json
import re

from playwright.sync_api import expect

from tests.support import small
from tests.support.install import ROOT
from tests.system.openai.playground.user import (
    CHAT,
    SETTINGS,
    attach,
    begin_endless,
    draft,
    ended,
    enter_key,
    expect_turns,
    files_shown,
    image_of,
    next_turn,
    open_tab,
    picture_of,
    press,
    send,
    set_up,
    start_afresh,
    work_in,
)
from tests.system.openai.support import (
    KEY,
    PICTURES,
    data_url,
    picture_part,
)
from triton_omni.tools.demo.scoring import picture_fault


def test_work_outlasts_a_reload_and_back_until_it_is_erased(page, server):
    def seen():
        expect(page.locator("#send")).to_be_enabled()
        fields = page.locator("#composer :is(input, textarea)")
        values = fields.evaluate_all("fields => fields.map(field => [field.value, field.checked])")
        return page.locator("main").inner_text(), files_shown(page.locator("main")), values

    fresh_text = page.locator("#thread").inner_text()
    page.fill("[name=seed]", "")
    first = send(page, "Draw", "a red circle")
    send(page, "Edit", "make it green")
    send(page, "Ask", "what color is the circle?")
    last = send(page, "Ask", "what shape is this?")
    expect(first.locator(".state")).to_contain_text(re.compile(r"seed \d+"))
    press(last, "Continue")
    attach(page, "a.png", PICTURES[0])
    page.get_by_label("Think").check()
    page.fill("#prompt", "a draft\nof two lines")
    before = seen()

    page.reload()
    assert seen() == before
    page.goto(f"{server.url}/playground/icon.svg")
    page.go_back()
    assert seen() == before

    page.once("dialog", lambda dialog: dialog.dismiss())
    press(page, "Start afresh")
    assert seen() == before
    start_afresh(page)
    erased = seen()
    page.reload()
    assert seen() == erased
    assert (page.locator("#thread").inner_text(), erased[1]) == (fresh_text, [])
    assert [page.input_value(field) for field in ("#prompt", "[name=num_inference_steps]")] == ["", ""]


def test_tabs_follow_one_conversation_and_lose_no_turn(page, server):
    send(page, "Ask", "what color is grass?")
    draft(page, "first", PICTURES[0])
    other, plain = open_tab(page.context, page.url), open_tab(page.context, server.url)
    tabs = page, other, plain
    assert [work_in(tab) for tab in tabs] == [(["what color is grass?"], "first", [PICTURES[0]])] * 3

    enter_key(other, KEY)
    press(other, "Remove first.png")
    expect(page.get_by_label("Remove first.png")).to_be_hidden()
    press(other, "New picture")
    expect(page.locator("#send")).to_have_text("Draw")
    running = begin_endless(page)
    followed = plain.locator(".turn").nth(1)
    plain.reload()
    expect(followed.locator(".state")).to_contain_text("Denoising")
    press(followed, "Cancel")
    expect(running.locator(".state")).to_have_text("Cancelled")

    # Both send at one moment, before either has heard of the other's turn.
    prompts = ["what color is grass?", "a red circle"]
    at = page.evaluate("Date.now() + 1000")
    for tab, example in (page, "Draw a red circle"), (other, "Think a triangle the color of grass"):
        tab.get_by_role("button", name=example).evaluate(
            """(button, at) => setTimeout(() => {
                while (Date.now() < at);
                button.click();
            }, at - Date.now() - 100)""",
            at,
        )
    for tab in tabs:
        expect(tab.get_by_role("link", name="Save")).to_have_count(2)
    work, pictures = work_in(page), files_shown(page.locator("#turns"))
    assert sorted(work[0]) == sorted([*prompts, "a red circle", "a triangle the color of grass"])
    plain.reload()
    for tab in tabs:
        expect_turns(tab, work[0])
        assert files_shown(tab.locator("#turns")) == pictures

    press(page, "New picture")
    begin_endless(page)
    start_afresh(other)
    server.wait_until_idle()
    page.reload()
    assert [work_in(tab) for tab in tabs] == [([], "", [])] * 3


def test_a_new_conversation_leaves_the_others_to_be_opened_again(new_page, server):
    first = open_tab(new_page.context, server.url)
    draft(first, "first", PICTURES[0])
    second = open_tab(first.context, server.url)
    with second.expect_event("load"):
        second.get_by_role("link", name="New conversation").click()
    assert work_in(second) == ([], "", [])
    draft(second, "second", PICTURES[1])
    assert work_in(first) == ([], "first", [PICTURES[0]])
    for tab in first, second:
        tab.close()

    page = open_tab(new_page.context, server.url)
    assert work_in(page) == ([], "second", [PICTURES[1]])
    page.get_by_text("1 other conversation").click()
    with page.expect_event("load"):
        page.get_by_role("link", name="first").click()
    assert work_in(page) == ([], "first", [PICTURES[0]])


def test_what_an_earlier_release_stored_opens_whole(new_page, server):
    page, records = new_page, json.loads((ROOT / "tests/stored/playground_1.json").read_text())
    page.goto(f"{server.url}/playground/icon.svg")
    page.evaluate(
        """records => new Promise(resolve => {
            const opening = indexedDB.open("triton-omni-playground");
            opening.onupgradeneeded = () => {
                const store = opening.result.createObjectStore("work");
                for (const [key, value] of records) store.put(value, key);
            };
            opening.onsuccess = () => resolve(opening.result.close());
        })""",
        records,
    )
    page.goto(server.url)
    enter_key(page, KEY)
    turns, prompt, pictures = work_in(page)
    assert (turns, prompt) == (["a red circle", "what color is the circle?"], "a draft\nof two lines")
    stored = [records[0][1]["picture"], *dict(records)["pictures"]]
    assert list(map(data_url, pictures)) == [picture["url"] for picture in stored]
    assert picture_of(page.locator(".turn").first) == pictures[0]
    expect(page.locator(".answer").last).to_have_text("red")
    expect(page.locator("#context")).to_contain_text("1 exchange")
    expect(page.locator("[name=seed]")).to_be_visible()
    assert {name: int(page.input_value(f"[name={name}]")) for name in SETTINGS} == SETTINGS
    for label in ("Text", "Think", "Python"):
        expect(page.get_by_label(label, exact=True)).to_be_checked()

    press(page.locator(".turn").first, "Continue")
    press(page, "Remove a.png")
    with page.expect_request(CHAT) as sent:
        send(page, "Ask", "what shape is this?")
    assert sent.value.post_data_json["messages"][1]["content"] == [picture_part(pictures[0])]


def test_a_request_that_a_reload_cut_short_can_be_tried_again(page):
    turn = begin_endless(page)
    other = open_tab(page.context, page.url)
    expect(other.locator(".state")).to_contain_text("Denoising")
    page.reload()
    for tab in page, other:
        expect(tab.locator(".state")).to_have_text("Interrupted")
    again = next_turn(page)
    press(turn, "Try again")
    assert picture_fault(image_of(ended(again)), "red", "circle") is None


def test_a_full_store_is_said(new_page, server):
    quota = {"origin": server.url, "quotaSize": 200_000}
    new_page.context.new_cdp_session(new_page).send("Storage.overrideQuotaForOrigin", quota)
    page = set_up(new_page, server)
    attach(page, "large.png", small.as_file(small.noise_image(size=(600, 600))))
    expect(page.locator("#unsaved")).to_contain_text("storage is full")
    press(page, "Remove large.png")
    expect(page.locator("#unsaved")).to_be_hidden()


def refuse_puts(page, which):
    """A stand-in for a store that fills up, as Chromium applies a new quota only when it pleases."""
    page.evaluate(
        f"""() => {{
            const {{ put }} = IDBObjectStore.prototype;
            IDBObjectStore.prototype.put = function (value, key) {{
                if ({which}) throw new DOMException("", "QuotaExceededError");
                return put.call(this, value, key);
            }};
        }}"""
    )


def test_starting_afresh_ends_the_notice_of_a_full_store(page):
    refuse_puts(page, "true")
    send(page, "Ask", "what color is grass?")
    expect(page.locator("#unsaved")).to_contain_text("start afresh")
    start_afresh(page)
    expect(page.locator("#unsaved")).to_be_hidden(timeout=10_000)


def test_a_result_that_found_no_room_is_not_used_after_a_reload(page):
    refuse_puts(page, "value?.parts?.length")
    drawn = send(page, "Draw", "a red circle")
    expect(page.locator("#unsaved")).to_contain_text("storage is full")
    for prepare in (lambda: None, lambda: press(send(page, "Draw", "a blue square"), "Continue")):
        prepare()
        page.reload()
        expect(drawn.locator(".state")).to_have_text("Interrupted")
        expect(page.locator("#context")).to_have_text("Uses no picture and no earlier turn", timeout=10_000)
        refuse_puts(page, "value?.parts?.length")


def test_the_page_works_without_a_store(new_page, server):
    new_page.add_init_script("indexedDB.open = () => { throw new DOMException('', 'SecurityError') }")
    page = set_up(new_page, server)
    expect(page.locator("#unsaved")).to_contain_text("store nothing")
    assert picture_fault(image_of(send(page, "Draw", "a red circle")), "red", "circle") is None
