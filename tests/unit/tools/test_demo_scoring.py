import io
import re
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from triton_omni.tools.demo.scoring import (
    SKILLS,
    find_faults,
    interleaved_fault,
    make_trials,
    picture_fault,
    read_picture,
    text_fault,
)
from triton_omni.tools.demo.shapes import COLORS, RIDDLES, SHAPES, WHITE, Figure, draw, random_figure

CIRCLE = Figure("red", "circle", 32, 32, 30)


@pytest.mark.parametrize("smooth", [True, False])
def test_right_pictures_pass_and_are_located(smooth):
    random = Random(0)
    for figure in (random_figure(random) for _ in range(60)):
        picture = draw(figure, smooth=smooth)
        assert picture_fault(picture, figure.color, figure.shape) is None
        found = read_picture(picture).figure
        assert (found.x, found.y, found.size) == pytest.approx((figure.x, figure.y, figure.size), abs=1.5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("color", COLORS)
def test_a_picture_passes_only_as_what_it_is(color, shape):
    picture = draw(replace(CIRCLE, color=color, shape=shape))
    passes = [(c, s) for c in COLORS for s in SHAPES if picture_fault(picture, c, s) is None]
    assert passes == [(color, shape)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [(64, 42), (42, 64)])
def test_oblongs_fail(shape, size):
    picture = Image.new("RGB", (64, 64), WHITE)
    picture.paste(draw(replace(CIRCLE, shape=shape, size=44)).resize(size))
    assert "no clear shape" in picture_fault(picture, "red", shape)


def test_a_triangle_must_point_up():
    assert "no clear shape" in picture_fault(
        draw(replace(CIRCLE, shape="triangle")).rotate(180), "red", "triangle"
    )


def painted(box, rgb):
    picture = draw(CIRCLE)
    ImageDraw.Draw(picture).rectangle(box, rgb)
    return picture


def noisy(deviation):
    pixels = np.random.default_rng(0).normal(np.asarray(draw(CIRCLE)), deviation)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def recolored(old, new):
    pixels = np.array(draw(CIRCLE, smooth=False))
    pixels[(pixels == old).all(2)] = new
    return Image.fromarray(pixels)


SPOILT = {
    "missing": None,
    "blank": Image.new("RGB", (64, 64), WHITE),
    "black": Image.new("RGB", (64, 64)),
    "noisy": noisy(50),
    "only noise": noisy(1000),
    "orange": recolored(COLORS["red"], (240, 120, 30)),
    "washed out": recolored(COLORS["red"], (232, 115, 115)),
    "on grey": recolored(WHITE, (190, 190, 190)),
    "on pink": recolored(WHITE, (245, 200, 200)),
    "with a blue blot": painted((0, 0, 12, 12), COLORS["blue"]),
    "with a red blot": painted((0, 0, 14, 14), COLORS["red"]),
    "hollow": painted((24, 24, 40, 40), WHITE),
}


@pytest.mark.parametrize("name", SPOILT)
def test_spoilt_pictures_fail(name):
    assert picture_fault(SPOILT[name], "red", "circle")


def test_faint_noise_passes():
    assert picture_fault(noisy(5), "red", "circle") is None


def test_a_picture_filled_with_one_color_is_no_square():
    assert picture_fault(Image.new("RGB", (64, 64), COLORS["red"]), "red", "square")


@pytest.mark.parametrize("change", [{"x": 36}, {"y": 28}, {"size": 35}, {"size": 26}])
def test_an_edit_must_keep_place_and_size(change):
    green = replace(CIRCLE, color="green")
    assert picture_fault(draw(green), "green", "circle", draw(CIRCLE)) is None
    assert "moved or resized" in picture_fault(
        draw(replace(green, **change)), "green", "circle", draw(CIRCLE)
    )


@pytest.mark.parametrize(
    ("text", "expected", "right"),
    [
        ("Red.", "red", True),
        ("a red circle", "circle", True),
        ("<think>grass is green, so a green circle</think>", "green", True),
        ("", "red", False),
        ("blue", "red", False),
        ("colored", "red", False),
        ("red or green", "red", False),
        ("a circle, a square", "square", False),
    ],
)
def test_a_text_must_name_the_answer_and_no_rival(text, expected, right):
    assert (text_fault(text, expected) is None) == right


@pytest.mark.parametrize(
    ("parts", "fault"),
    [
        (["red", draw(CIRCLE), "blue"], "said 'blue', not red"),
        (["", draw(replace(CIRCLE, shape="square")), "red"], "a red square, not a red circle"),
        (["", SPOILT["orange"], "red"], "not one known color on white"),
        (["red"], "not a picture between two texts: ['red']"),
        (["red", draw(CIRCLE)], "not a picture between two texts: ['red', '...']"),
    ],
)
def test_an_interleaved_answer_must_draw_the_shape_and_then_name_its_color(parts, fault):
    assert interleaved_fault(parts, "circle") == fault


def test_trials_follow_their_seed():
    assert (
        make_trials("edit", 5, seed=1) == make_trials("edit", 8, seed=1)[:5] != make_trials("edit", 5, seed=2)
    )
    with pytest.raises(ValueError, match="'paint'"):
        make_trials("paint", 1)


def perfect_model(text, images, seed, modality="image", think=False):
    figure = CIRCLE
    if images:
        figure = read_picture(Image.open(io.BytesIO(images[0])).resize((64, 64))).figure
    if modality == "text":
        return SimpleNamespace(image=None, text=figure.shape if "shape" in text else figure.color)
    words = re.findall(r"\w+", text)
    colors = [RIDDLES[text.split(" of ")[1].rstrip(".")]] if think else [w for w in words if w in COLORS]
    shape = next((word for word in words if word in SHAPES), figure.shape)
    if modality == "interleaved":
        color = Random(seed).choice(list(COLORS))
        return SimpleNamespace(parts=["", draw(replace(figure, color=color, shape=shape)), color])
    return SimpleNamespace(image=draw(replace(figure, color=colors[0], shape=shape)), text=colors[0] * think)


@pytest.mark.parametrize("skill", SKILLS)
def test_a_perfect_model_gets_full_marks(skill):
    assert find_faults(perfect_model, skill, 30) == []


@pytest.mark.parametrize("skill", SKILLS)
def test_a_model_that_ignores_the_request_scores_low(skill):
    result = SimpleNamespace(image=draw(CIRCLE), text="red", parts=["", draw(CIRCLE), "red"])
    # Where the colour is free, only the shape can be wrong.
    assert len(find_faults(lambda *_, **__: result, skill, 30)) > (15 if skill == "interleave" else 21)


@pytest.mark.parametrize("spoilt", [{"text": ""}, {"image": None}])
def test_thinking_needs_both_the_thought_and_the_picture(spoilt):
    def model(*args, **inputs):
        return SimpleNamespace(**vars(perfect_model(*args, **inputs)) | spoilt)

    assert len(find_faults(model, "think", 5)) == 5
