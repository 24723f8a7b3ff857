"""Painting a mask in the playground."""

import io

import numpy as np
from PIL import ExifTags, Image
from playwright.sync_api import expect

from tests.support import small
from tests.system.openai.playground.user import (
    CHAT,
    attach,
    begin,
    begin_endless,
    choose,
    ended,
    file_at,
    files_shown,
    image_of,
    next_turn,
    open_tab,
    overflow,
    picture_of,
    press,
    run_copy,
    send,
)
from tests.system.openai.support import PICTURES


def turned(image_format, size=(90, 150)):
    """A file whose upright picture has the sides swapped."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    small.noise_image(size=size).save(file, image_format, exif=exif)
    return file.getvalue()


def places(page, points):
    """`points` are in fractions of the picture's sides."""
    expect(page.get_by_role("dialog")).to_be_visible()
    box = page.locator("#surface img").bounding_box()
    return [{"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in points]


def paint(page, *points):
    first, *others = places(page, points)
    page.mouse.move(**first)
    page.mouse.down()
    for place in others:
        page.mouse.move(**place)
    page.mouse.up()


def paint_dot(page):
    press(page, "Brush")
    paint(page, (0.3, 0.3))
    press(page, "Done")


def strokes(page):
    return page.locator("#context .strokes path")


def painted_in(request):
    alpha = np.array(Image.open(io.BytesIO(file_at(request["mask"]))).getchannel("A"))
    assert set(np.unique(alpha)) == {0, 255}
    return alpha == 0


def edit(page):
    """Return the turn and its request."""
    with page.expect_request(CHAT) as sent:
        turn = send(page, "Edit", "make it blue")
    return turn, sent.value.post_data_json


def assert_changed_only(painted, turn, before):
    changed = (np.array(image_of(turn)) != np.array(before)).any(axis=2)
    assert not changed[~painted].any()
    assert changed[painted].mean() > 0.5


def test_only_what_was_painted_changes(page, tmp_path):
    photo = turned("JPEG")
    attach(page, "photo.jpg", photo)
    attach(page, "second.png", PICTURES[0])
    press(page, "Brush")
    paint(page, (0.8, 0.8))
    press(page, "Clear")
    page.get_by_label("Size").fill("20")
    paint(page, (0.2, 1 / 3), (0.6, 1 / 3))
    for _ in range(2):
        paint(page, (0.9, 0.9))
    page.get_by_role("button", name="Undo").dblclick()
    expect(strokes(open_tab(page.context, page.url))).to_have_count(1)
    page.reload()
    turn, request = edit(page)

    painted, (y, x) = painted_in(request), np.mgrid[:90, :150] + 0.5
    distance = np.hypot(x - x.clip(30, 90), y - 30)
    assert painted.shape == (90, 150)
    assert painted[distance < 14].all()
    assert not painted[distance > 16].any()
    assert_changed_only(painted, turn, np.rot90(np.array(Image.open(io.BytesIO(photo))), -1))
    expect(strokes(page)).to_have_count(0)

    page.reload()
    expect(turn.locator(".follows")).to_have_text("with a mask")
    expect(turn.locator(".sources > :first-child path")).to_have_count(1)
    expect(page.locator("#code")).to_contain_text('"mask": "data:image/png…"')
    assert run_copy(page, "curl", tmp_path)[1][1] == picture_of(turn)
    assert run_copy(page, "Python", tmp_path)[1] == [picture_of(turn)]


def test_a_finger_paints_on_the_last_picture_of_the_history(page):
    send(page, "Draw", "a red circle")
    last = send(page, "Edit", "make it green")
    press(last, "Continue")
    page.set_viewport_size({"width": 320, "height": 640})
    press(page, "Brush")
    start, end = places(page, [(0.5, 0.25), (0.5, 0.75)])
    assert files_shown(page.get_by_role("dialog")) == [picture_of(last)]
    expect(page.get_by_role("button", name="Done")).to_be_in_viewport(ratio=1)
    screen = page.context.new_cdp_session(page)
    for kind, points in ("touchStart", [start]), ("touchMove", [end]), ("touchEnd", []):
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(strokes(page)).to_have_count(1)
    page.keyboard.press("Escape")
    assert overflow(page) == {0}

    turn, request = edit(page)
    assert painted_in(request)[16:48, 32].all()
    assert_changed_only(painted_in(request), turn, image_of(last))
    assert files_shown(turn.locator(".sources")) == [picture_of(last)]


def test_a_mask_goes_with_its_picture_and_stays_with_its_turn(page):
    for name, file in zip("ab", PICTURES, strict=True):
        attach(page, name, file)
    paint_dot(page)
    press(page, "Remove a")
    expect(strokes(page)).to_have_count(0)
    press(page, "Remove b")
    attach(page, "a", PICTURES[0])
    expect(strokes(page)).to_have_count(0)

    paint_dot(page)
    requests = []
    page.route(CHAT, lambda route: (requests.append(route.request.post_data_json), route.abort()))
    failed = send(page, "Edit", "make it blue")
    page.reload()
    again = next_turn(page)
    press(failed, "Try again")
    attach(page, "b", PICTURES[1])
    press(ended(again), "Revise")
    assert files_shown(page.locator("#context")) == PICTURES
    press(send(page, "Edit", "make it green"), "Revise")
    choose(page, "Text")
    expect(page.get_by_role("button", name="Brush")).to_be_hidden()
    send(page, "Ask", "what shape is this?")
    assert painted_in(requests[0]).any()
    assert [request.get("mask") for request in requests] == [requests[0]["mask"]] * 3 + [None]


def test_the_brush_and_a_running_request_leave_each_other_alone(page, server):
    first = picture_of(send(page, "Draw", "a red circle"))
    running = begin_endless(page, "Edit")
    page.get_by_role("button", name="Brush").press("Enter")
    expect(page.get_by_role("button", name="Done")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#prompt")).to_be_focused()
    press(running, "Cancel")
    server.wait_until_idle()

    held = []
    page.route(CHAT, lambda route: held.append(route))
    turn = begin(page, "Edit", "make it green")
    paint_dot(page)
    assert "mask" not in held[0].request.post_data_json
    held[0].continue_()
    assert picture_of(ended(turn)) != first
    assert (files_shown(page.locator("#context")), strokes(page).count()) == ([first], 1)
    press(turn, "Edit it")
    expect(strokes(page)).to_have_count(0)


def test_the_advice_on_a_picture_too_wide_for_a_result_works(page):
    attach(page, "wide.png", small.as_file(Image.new("RGB", (4100, 400))))
    paint_dot(page)
    failed, _ = edit(page)
    expect(failed.locator(".error")).to_contain_text("set Width and Height, then press Try again")
    page.fill("[name=width]", "410")
    page.fill("[name=height]", "40")
    again = next_turn(page)
    press(failed, "Try again")
    changed = np.array(image_of(ended(again))).any(axis=2)
    assert changed.shape == (40, 410)
    assert changed[:, 123].any()
    assert not changed[:, 150:].any()


def test_a_picture_that_the_browser_shows_differently_cannot_be_painted(page):
    xmp = io.BytesIO()
    small.noise_image().save(xmp, "JPEG", xmp=b'<rdf:Description tiff:Orientation="3"/>')
    tiff = small.as_file(small.noise_image(), "TIFF")
    for name, file in ("a.webp", turned("WEBP")), ("a.jpg", xmp.getvalue()), ("a.tiff", tiff):
        attach(page, name, file)
        press(page, "Brush")
        expect(page.locator("#composer-error")).to_contain_text(f"cannot show {name} as the server reads it")
        expect(page.get_by_role("dialog")).to_be_hidden()
        press(page, f"Remove {name}")
