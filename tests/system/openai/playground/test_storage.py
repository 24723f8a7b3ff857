"""What the playground keeps in the browser: across reloads, tabs and releases, and when there is no room."""

import json
import re

from playwright.sync_api import expect

from tests.support import small
from tests.support.install import ROOT
from tests.system.openai.playground.user import (
    SETTINGS,
    attach,
    begin_endless,
    draft,
    ended,
    enter_key,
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


def test_tabs_leave_each_others_work_alone(page, server):
    send(page, "Ask", "what color is grass?")
    draft(page, "first", PICTURES[0])
    first = (["what color is grass?"], "first", [PICTURES[0]])

    other = open_tab(page.context, server.url)
    enter_key(other, KEY)
    send(other, "Ask", "what shape is this?")
    draft(other, "second", PICTURES[1])
    for tab, work in (page, first), (other, (["what shape is this?"], "second", [PICTURES[1]])):
        tab.reload()
        assert work_in(tab) == work

    start_afresh(other)
    expect(page.locator("#others")).to_be_hidden()
    for tab, work in (page, first), (other, ([], "", [])):
        tab.reload()
        assert work_in(tab) == work


def test_a_new_tab_leaves_the_work_of_one_that_shows_another_page_alone(page, server):
    draft(page, "first", PICTURES[0])
    page.goto(f"{server.url}/playground/icon.svg")
    other = open_tab(page.context, server.url)
    assert work_in(other) == ([], "", [])
    draft(other, "second", PICTURES[1])
    page.go_back()
    assert work_in(page) == ([], "first", [PICTURES[0]])


def test_the_work_of_closed_tabs_opens_again(new_page, server):
    context, works = new_page.context, {"first": PICTURES[0], "second": PICTURES[1]}
    tabs = [open_tab(context, server.url) for _ in works]
    for tab, work in zip(tabs, works.items(), strict=True):
        draft(tab, *work)
    address = tabs[0].url
    for tab in tabs:
        tab.close()

    reopened = open_tab(context, address)
    assert work_in(reopened) == ([], "first", [PICTURES[0]])
    page = open_tab(context, server.url)
    page.get_by_text("2 other conversations").click()
    with page.expect_event("load"):
        page.get_by_role("link", name="second").click()
    assert work_in(page) == ([], "second", [PICTURES[1]])


def test_two_tabs_on_one_conversation_each_keep_a_copy(page):
    send(page, "Ask", "what color is grass?")
    draft(page, "first", PICTURES[0])
    first = work_in(page)

    other = open_tab(page.context, page.url)
    assert work_in(other) == first
    start_afresh(other)
    draft(other, "second", PICTURES[1])
    for tab, work in (other, ([], "second", [PICTURES[1]])), (page, first):
        tab.reload()
        assert work_in(tab) == work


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


def test_a_request_that_a_reload_cut_short_can_be_tried_again(page):
    turn = begin_endless(page)
    page.reload()
    expect(turn.locator(".state")).to_have_text("Interrupted")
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
    refuse_puts(page, "value?.picture")
    drawn = send(page, "Draw", "a red circle")
    expect(page.locator("#unsaved")).to_contain_text("storage is full")
    for prepare in (lambda: None, lambda: press(send(page, "Draw", "a blue square"), "Continue")):
        prepare()
        page.reload()
        expect(drawn.locator(".state")).to_have_text("Interrupted")
        expect(page.locator("#context")).to_have_text("Uses no picture and no earlier turn", timeout=10_000)
        refuse_puts(page, "value?.picture")


def test_the_page_works_without_a_store(new_page, server):
    new_page.add_init_script("indexedDB.open = () => { throw new DOMException('', 'SecurityError') }")
    page = set_up(new_page, server)
    expect(page.locator("#unsaved")).to_contain_text("store nothing")
    assert picture_fault(image_of(send(page, "Draw", "a red circle")), "red", "circle") is None
