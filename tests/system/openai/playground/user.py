"""What a user does in the playground, and sees there."""

import base64
import io
import json
import os
import re
import subprocess
import sys

from PIL import Image
from playwright.sync_api import expect

from tests.system.openai.support import ENDLESS_DRAWING, KEY

SETTINGS = {"num_inference_steps": 6, "seed": 7}
ENDLESS = ENDLESS_DRAWING["num_inference_steps"]
CHAT = "**/chat/completions"

_TRANSFER = """files => {
    const transfer = new DataTransfer();
    for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
    return transfer;
}"""
_WATCH = """turns => {
    const seen = new Map();
    new MutationObserver(() => {
        const image = turns.querySelector(".frame img");
        if (image?.checkVisibility()) seen.set(image.src, image.alt);
    }).observe(turns, {subtree: true, childList: true, attributes: true});
    return seen;
}"""


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def enter_key(page, key):
    page.get_by_placeholder("API key").fill(key)
    press(page, "Connect")


def set_steps(page, steps):
    page.fill("[name=num_inference_steps]", str(steps))


def next_turn(page):
    return page.locator(".turn").nth(page.locator(".turn").count())


def ended(turn):
    expect(turn.get_by_role("button", name="Inspect")).to_be_visible()
    return turn


def choose(page, mode):
    page.get_by_label(mode, exact=True).check()


def begin(page, verb, prompt):
    turn = next_turn(page)
    choose(page, {"Ask": "Text", "Interleave": "Interleaved"}.get(verb, "Picture"))
    page.fill("#prompt", prompt)
    press(page.locator("#composer"), "Ask" if verb == "Interleave" else verb)
    return turn


def set_up(page, server):
    page.goto(server.url)
    enter_key(page, KEY)
    expect(page.locator("#send")).to_be_enabled()
    press(page, "Settings")
    for name, value in SETTINGS.items():
        page.fill(f"[name={name}]", str(value))
    return page


def begin_endless(page, verb="Draw", prompt="a red circle"):
    set_steps(page, ENDLESS)
    turn = begin(page, verb, prompt)
    expect(turn.locator(".state")).to_contain_text(re.compile(rf"step \d+ of {ENDLESS}$"))
    set_steps(page, SETTINGS["num_inference_steps"])
    return turn


def send(page, verb, prompt):
    return ended(begin(page, verb, prompt))


def add(page, files):
    """`files` maps names to bytes. Each claims to be a PNG."""
    chosen = [{"name": name, "mimeType": "image/png", "buffer": file} for name, file in files.items()]
    page.set_input_files("#files", chosen)


def attach(page, name, file):
    add(page, {name: file})
    expect(page.get_by_label(f"Remove {name}")).to_be_visible()


def open_tab(context, url):
    page = context.new_page()
    page.goto(url)
    expect(page.locator("#composer")).to_be_visible()
    return page


def draft(page, prompt, file):
    """The picture is named after the prompt."""
    page.fill("#prompt", prompt)
    attach(page, f"{prompt}.png", file)


def work_in(page):
    """The turns' prompts, the draft, and the pictures that go with it."""
    expect(page.locator("#composer")).to_be_visible()
    turns = page.locator(".turn .prompt").all_text_contents()
    return turns, page.input_value("#prompt"), files_shown(page.locator("#context"))


def expect_turns(page, prompts):
    expect(page.locator(".turn .prompt")).to_have_text(prompts)


def rows_of(timings):
    """The milliseconds of each row."""
    rows = re.findall(r"(.+)\n(\N{MINUS SIGN}?)([\d.]+) (m?s)", timings.inner_text())
    return {
        label: float(number) * (-1 if minus else 1) * (1 if unit == "ms" else 1000)
        for label, minus, number, unit in rows
    }


def start_afresh(page):
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Start afresh")


def drop(page, files):
    transfer = page.evaluate_handle(_TRANSFER, [[name, list(file)] for name, file in files.items()])
    page.dispatch_event("main", "drop", {"dataTransfer": transfer})


def file_at(url):
    return base64.b64decode(url.partition(",")[2])


def files_shown(scope):
    return list(map(file_at, scope.locator("img").evaluate_all("images => images.map(image => image.src)")))


def watch_pictures(page):
    """Return a function that lists each picture that the first turn has shown since, with its description."""
    seen = page.locator("#turns").evaluate_handle(_WATCH)
    return lambda: [(words, file_at(url)) for url, words in seen.evaluate("seen => [...seen]")]


def picture_of(turn):
    turn.locator(".frame img").evaluate("image => image.decode()")
    (file,) = files_shown(turn.locator(".frame"))
    return file


def image_of(turn):
    return Image.open(io.BytesIO(picture_of(turn)))


def save(page, turn):
    with page.expect_download() as download:
        turn.get_by_role("link", name="Save").click()
    return download.value


def run_copy(page, language, scratch):
    """Run the copied request in an empty folder. Return what it prints, and its files in order of name."""
    choose(page, language)
    press(page, "Copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    code = page.evaluate("navigator.clipboard.readText()")
    assert KEY[:7] not in code
    (folder := scratch / language).mkdir()
    command = ["bash" if language == "curl" else sys.executable]
    env = {"PATH": os.environ["PATH"], "TRITON_OMNI_API_KEY": KEY}
    printed = subprocess.check_output(command, input=code.encode(), cwd=folder, env=env, timeout=100)
    return printed.decode(), [path.read_bytes() for path in sorted(folder.iterdir())]


def overflow(page):
    """By how many pixels each part is too wide."""
    parts = page.locator("html, .top, .top > *, #thread, #composer, .chip, .tools, #inspector")
    return set(parts.evaluate_all("nodes => nodes.map(node => node.scrollWidth - node.clientWidth)"))


def chunks_of(route):
    """Let the server answer, and return its chunks."""
    return list(map(json.loads, re.findall(r"^data: (\{.*)", route.fetch().text(), re.MULTILINE)))


def reply_with(route, chunks):
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    route.fulfill(body=body, content_type="text/event-stream")
