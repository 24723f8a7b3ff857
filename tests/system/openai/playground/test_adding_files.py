"""Which files the playground takes, and how it names one that it cannot."""

import io

import pillow_heif
from PIL import Image
from playwright.sync_api import expect

from tests.support import small
from tests.system.openai.playground.user import (
    SETTINGS,
    add,
    attach,
    drop,
    ended,
    files_shown,
    image_of,
    next_turn,
    overflow,
    picture_of,
    press,
    send,
)
from tests.system.openai.support import (
    PICTURES,
)
from triton_omni.tools.demo.scoring import picture_fault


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
    words = (
        "3.png is one too many: a request takes 3 pictures. Remove one with \N{MULTIPLICATION SIGN} first."
    )
    expect(page.locator("#composer-error")).to_have_text(words)
    expect(page.locator("#context img")).to_have_count(3)


def test_a_file_that_only_the_server_can_judge_is_named_too_and_spoils_nothing(page):
    attach(page, "scan.tiff", b"II*\0 and no more")
    failed = send(page, "Edit", "make it blue")
    expect(failed.locator(".error")).to_contain_text("scan.tiff is damaged. Press Revise, and remove it")
    drawn = next_turn(page)
    press(page, "Draw a red circle")
    ended(drawn)
    edited = next_turn(page)
    press(page, "Edit make it blue")
    assert picture_fault(image_of(ended(edited)), "blue", "circle") is None


def test_a_jpeg_may_lack_its_end_marker_but_not_its_data(page, server):
    whole = PICTURES[1]
    attach(page, "camera.jpg", whole[:-2])
    assert files_shown(page.locator("#context")) == [whole[:-2]]
    expected = server.client.generate("make it blue", whole, **SETTINGS)
    assert picture_of(send(page, "Edit", "make it blue")) == expected.image_bytes
    attach(page, "short.jpg", whole[:-500])
    expect(send(page, "Edit", "make it blue").locator(".error")).to_contain_text("short.jpg is damaged")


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
