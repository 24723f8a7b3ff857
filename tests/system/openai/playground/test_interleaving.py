"""Answers of text and pictures in turn, in the playground."""

import json
import re

from playwright.sync_api import expect

from tests.support.server import wait_until
from tests.system.openai.playground.user import (
    CHAT,
    SETTINGS,
    begin,
    begin_endless,
    choose,
    ended,
    files_shown,
    next_turn,
    open_tab,
    overflow,
    press,
    rows_of,
    run_copy,
    send,
)
from tests.system.openai.support import PICTURES, data_url, picture_part, text_part

EXAMPLE, SYSTEM = "draw any circle and name its color", "\n a \n\n"
DRAWS_TWICE = {"draw_marker": "e", "max_pictures": 2}  # each of the demo model's texts has that letter

# Lets a test deliver a reply one chunk at a time.
_HOLD_REPLY = """() => {
    const { fetch } = window;
    const stream = new TransformStream(), writer = stream.writable.getWriter();
    window.fetch = async (url, options) => {
        if (!url.endsWith("completions")) return fetch(url, options);
        window.fetch = fetch;
        return new Response(stream.readable.pipeThrough(new TextEncoderStream(), { signal: options.signal }));
    };
    return chunk => void writer.write(`data: ${JSON.stringify(chunk)}\\n\\n`);
}"""


def set_up_mode(page, **settings):
    choose(page, "Interleaved")
    for name, value in settings.items():
        page.fill(f"[name={name}]", str(value))


def parts_shown(turn):
    """Each part's visible text, or its picture's address, which is empty before the first preview."""
    read = "node => node.matches('p') ? node.innerText : node.querySelector('img')?.src ?? ''"
    return turn.locator(".parts > *").evaluate_all(f"nodes => nodes.map({read})")


def test_an_answer_is_shown_inspected_copied_kept_and_continued(page, server, tmp_path):
    page.get_by_label("Think").check()
    set_up_mode(page, system=SYSTEM, **DRAWS_TWICE)
    expect(page.get_by_label("Think")).to_be_hidden()
    turn = next_turn(page)
    with page.expect_request(CHAT) as sent:
        press(page, f"Interleave {EXAMPLE}")
    system = {"role": "system", "content": SYSTEM}
    assert sent.value.post_data_json["messages"][0] == system
    inputs = {"messages": json.dumps([system]), "modality": "interleaved", **DRAWS_TWICE, **SETTINGS}
    expected = server.client.generate(EXAMPLE, **inputs)
    texts, files = expected.parts[::2], list(expected.files)
    shown = parts_shown(ended(turn))
    assert texts[0] == f"<think>{shown[0]}</think><image_start>"
    assert shown[1:] == [data_url(files[0]), texts[1], data_url(files[1])]
    expect(turn.locator(".state")).to_contain_text("stopped at Max pictures")

    rounds = page.locator("#rounds details")
    expect(rounds.locator("summary")).to_contain_text(
        ["Round 1: text and picture", "Round 2: text and picture"]
    )
    rounds.last.click()
    tokens = expected.info["rounds"][1]["branches"]["gen"]["tokens"]
    expect(rounds.last).to_contain_text(f"gen {tokens} tokens")
    assert {"Decode", "Denoise"} < rows_of(rounds.last.locator(".timings")).keys()

    assert run_copy(page, "curl", tmp_path)[1][:2] == files
    assert run_copy(page, "Python", tmp_path) == ("".join(f"{text}\n" for text in texts), files)

    page.set_viewport_size({"width": 320, "height": 640})
    page.reload()
    ended(turn)
    assert (parts_shown(turn), overflow(page)) == (shown, {0})
    names = turn.get_by_role("link", name="Save").evaluate_all("links => links.map(link => link.download)")
    assert [name[-6:] for name in names] == ["-1.png", "-2.png"]

    for index, name, verb in (1, "Edit it", "Edit"), (0, "Ask", "Ask"):
        press(turn.locator(".drawing").nth(index), name)
        assert files_shown(page.locator("#context")) == [files[index]]
        expect(page.locator("#send")).to_have_text(verb)
    press(turn, "Continue")
    with page.expect_request(CHAT) as sent:
        expect(send(page, "Ask", "what shape is this?").locator(".error")).to_be_hidden()
    history = [text_part(texts[0]), picture_part(files[0]), text_part(texts[1]), picture_part(files[1])]
    assert [message["content"] for message in sent.value.post_data_json["messages"][:2]] == [
        EXAMPLE,
        history,
    ]


def test_parts_appear_in_their_places_and_outlast_a_cancellation(page):
    """The reply is the test's own, as the model is too quick to be watched, and writes no markup."""
    deliver = page.evaluate_handle(_HOLD_REPLY)
    turn, other = begin(page, "Interleave", "a maze"), open_tab(page.context, page.url)
    first, second = map(data_url, PICTURES)
    tagged = "<image_end><think><b>on</b></think><answer>left</answer>"
    for part, delta, more, shown in [
        (0, {"content": "<think>go"}, {}, ["go"]),
        (0, {"content": "</think><image_start>"}, {}, ["go"]),
        (1, {}, {"progress": {"step": 1, "steps": 4}}, ["go", ""]),
        (1, {}, {"preview": {"url": second}}, ["go", second]),
        (1, {"content": [picture_part(PICTURES[0])]}, {"modality": "image"}, ["go", first]),
        (2, {"content": tagged}, {}, ["go", first, "<b>on</b>\nleft"]),
        (3, {}, {"preview": {"url": second}}, ["go", first, "<b>on</b>\nleft", second]),
        (3, {}, {"progress": {"step": 3, "steps": 4}}, ["go", first, "<b>on</b>\nleft", second]),
    ]:
        deliver.evaluate(
            "(deliver, chunk) => deliver(chunk)", {"choices": [{"delta": delta}], "part": part, **more}
        )
        wait_until(lambda shown=shown: parts_shown(turn) == shown, what=f"part {part}")
    expect(other.locator(".state")).to_have_text("Denoising, step 4 of 5")
    assert parts_shown(other) == shown
    forming, bar = (node.bounding_box() for node in (turn.locator(".frame").last, turn.locator("progress")))
    assert forming["y"] <= bar["y"] < forming["y"] + forming["height"]

    press(turn, "Cancel")
    expect(other.locator(".state")).to_have_text("Cancelled")
    page.reload()
    assert parts_shown(ended(turn)) == parts_shown(other) == shown[:3]
    press(turn, "Edit it")
    assert files_shown(page.locator("#context")) == [PICTURES[0]]


def test_a_reload_keeps_the_text_before_an_unfinished_picture(page):
    turn = begin_endless(page, "Interleave", EXAMPLE)
    (text, _), other = parts_shown(turn), open_tab(page.context, page.url)
    page.reload()
    assert [parts_shown(ended(tab.locator(".turn"))) for tab in (page, other)] == [[text]] * 2


def test_the_advice_on_an_answer_that_cannot_fit_works(page):
    for settings, advice in [
        ({"max_pictures": 9, "max_tokens": 1024}, r"Max pictures to (\d+) or Max tokens to \d+"),
        ({"max_pictures": 200, "max_tokens": 5000}, r"Max pictures to (1) and Max tokens to (\d+)"),
    ]:
        set_up_mode(page, **settings)
        failed = send(page, "Interleave", "what color is grass?")
        words = failed.locator(".error").text_content()
        values = re.search(f"In Settings, set {advice}, then press Try again", words)
        assert values, words
        set_up_mode(page, **dict(zip(settings, values.groups(), strict=False)))
        again = next_turn(page)
        press(failed, "Try again")
        expect(ended(again).get_by_role("button", name="Continue")).to_be_visible()
        press(page, "Remove the exchanges")
