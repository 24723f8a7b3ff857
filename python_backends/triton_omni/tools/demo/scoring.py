"""Seeded trials of the demo model's skills. They are judged only from the pixels and the text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triton_omni.api.images import encode
from triton_omni.api.result import Result
from triton_omni.tools.demo.shapes import (
    COLORS,
    RIDDLES,
    SHAPES,
    SIDE,
    WHITE,
    Figure,
    draw,
    random_figure,
    silhouette,
)

SKILLS = ("draw", "edit", "ask", "think", "interleave")
LEAST_IOU = 0.85

_COLOR_TOLERANCE = 60  # an RGB distance; the nearest two colours are over 160 apart
_STRAY_SHARE = 0.02  # of the picture
_LARGEST_SHARE = 0.8  # a picture of one colour would otherwise pass as a square
_AREA_OF_BOX = {"circle": np.pi / 4, "square": 1.0, "triangle": 0.5}

_DRAW_PROMPTS = (
    "a {color} {shape}",
    "Draw a {color} {shape}.",
    "A {color} {shape} on a white background",
    "please draw a picture of a {color} {shape}",
)
_EDIT_PROMPTS = (
    "make it {color}",
    "Make the {shape} {color}.",
    "turn it {color}",
    "Change the color to {color}.",
)
_COLOR_QUESTIONS = ("what color is the {shape}?", "What colour is the {shape}?", "what color is this?")
_SHAPE_QUESTIONS = ("what shape is this?", "What shape is it?")
_RIDDLE_PROMPTS = ("a {shape} the color of {thing}", "Draw a {shape} the colour of {thing}.")
_INTERLEAVE_PROMPTS = ("draw any {shape} and name its color", "Draw a {shape}, then tell me its colour.")

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Reading:
    """The ideal figure that fits a picture best, and how well."""

    figure: Figure
    iou: float
    mask: Mask  # of the picture's own shape


def read_picture(picture: Image.Image) -> Reading | None:
    """Fit a figure to a picture. Return None unless it shows one of the known colours on white."""
    ink = np.subtract(WHITE, np.asarray(picture.convert("RGB")), dtype=np.float64)
    inked = np.linalg.norm(ink, axis=2) > 2 * _COLOR_TOLERANCE
    if not inked.any():
        return None
    typical = WHITE - np.median(ink[inked], axis=0)
    distances = {name: float(np.linalg.norm(typical - rgb)) for name, rgb in COLORS.items()}
    color = min(distances, key=distances.__getitem__)
    # Edge pixels are blends of the colour and white. Whatever is no such blend is stray.
    full = np.subtract(WHITE, COLORS[color])
    coverage = np.clip(ink @ full / (full @ full), 0, 1)
    stray = np.linalg.norm(ink - coverage[..., None] * full, axis=2) > _COLOR_TOLERANCE
    mask = (coverage > 0.5) & ~stray
    haze = (coverage > 0.15) & ~_grown(_grown(mask))
    on_white = (stray | haze).mean() <= _STRAY_SHARE and 0 < mask.mean() <= _LARGEST_SHARE
    if distances[color] > _COLOR_TOLERANCE or not on_white:
        return None
    return max((_fit(mask, color, shape) for shape in SHAPES), key=lambda reading: reading.iou)


def _grown(mask: Mask) -> Mask:
    padded = np.pad(mask, 1)
    grown: Mask = mask | padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
    return grown


def _iou(first: Mask, second: Mask) -> float:
    return float((first & second).sum() / (first | second).sum())


def _fit(mask: Mask, color: str, shape: str) -> Reading:
    """Estimate the figure from the mask's area and centroid, then improve it by hill climbing."""

    def measure(figure: Figure) -> Reading:
        ideal = np.asarray(silhouette(figure, max(mask.shape), 4))[: mask.shape[0], : mask.shape[1]]
        return Reading(figure, _iou(mask, ideal > 127), mask)

    size = float(np.sqrt(mask.sum() / _AREA_OF_BOX[shape]))
    y, x = (float(indices.mean()) + 0.5 for indices in np.nonzero(mask))
    best = measure(Figure(color, shape, x, y - size / 6 if shape == "triangle" else y, size))
    while True:
        at = best.figure
        moves = [
            replace(at, **{name: getattr(at, name) + step})
            for step in (-0.5, 0.5)
            for name in ("x", "y", "size")
        ]
        nearby = max(map(measure, moves), key=lambda reading: reading.iou)
        if nearby.iou <= best.iou:
            return best
        best = nearby


def picture_fault(
    picture: Image.Image | None, color: str, shape: str, source: Image.Image | None = None
) -> str | None:
    """Say what is wrong with a picture, if anything. An edit must keep the place and size of its `source`."""
    if picture is None:
        return "no picture"
    reading = read_picture(picture)
    if reading is None:
        return "not one known color on white"
    if reading.iou < LEAST_IOU:
        return f"no clear shape: IoU {reading.iou:.2f} with a {reading.figure.shape}"
    if (reading.figure.color, reading.figure.shape) != (color, shape):
        return f"a {reading.figure.color} {reading.figure.shape}, not a {color} {shape}"
    if source is None:
        return None
    before = read_picture(source.resize(picture.size, Image.Resampling.BICUBIC))
    overlap = _iou(reading.mask, before.mask) if before else 0.0
    return None if overlap >= LEAST_IOU else f"moved or resized: IoU {overlap:.2f} with the source"


def text_fault(text: str, expected: str) -> str | None:
    """Return None if the text names `expected`, a colour or a shape, and no other word of that kind."""
    named = set(re.findall("[a-z]+", text.lower())) & set(COLORS if expected in COLORS else SHAPES)
    return None if named == {expected} else f"said {text!r}, not {expected}"


def interleaved_fault(parts: Sequence[str | Image.Image], shape: str) -> str | None:
    """The picture may have any colour, but the text after it must name that one."""
    match parts:
        case [str(), Image.Image() as picture, str(text)]:
            color = reading.figure.color if (reading := read_picture(picture)) else ""
            return picture_fault(picture, color, shape) or text_fault(text, color)
    return f"not a picture between two texts: {[part if isinstance(part, str) else '...' for part in parts]}"


@dataclass(frozen=True)
class Trial:
    """A request, and what a right result shows and says."""

    text: str
    inputs: Mapping[str, Any]
    source: Image.Image | None = None
    shows: tuple[str, str] | None = None  # a colour and a shape
    says: str | None = None
    describes: str | None = None  # a shape, which the answer draws and then names the colour of

    def run(self, generate: Callable[..., Result]) -> Result:
        images = [] if self.source is None else [encode(self.source, "png")]
        return generate(self.text, images=images, **self.inputs)

    def fault(self, result: Result) -> str | None:
        if self.describes:
            return interleaved_fault(result.parts, self.describes)
        wrong_text = text_fault(result.text, self.says) if self.says else None
        return wrong_text or (picture_fault(result.image, *self.shows, self.source) if self.shows else None)


def make_trials(skill: str, count: int, seed: int = 0) -> list[Trial]:
    """The same seed gives the same trials, and a larger count only adds to them."""
    if skill not in SKILLS:
        raise ValueError(f"skill must be one of {', '.join(SKILLS)}, got {skill!r}")
    return [_make_trial(skill, Random(f"{skill} {seed} {index}")) for index in range(count)]


def _make_trial(skill: str, random: Random) -> Trial:
    figure, inputs = random_figure(random), {"seed": random.getrandbits(32)}
    color, shape = figure.color, figure.shape
    if skill == "draw":
        text = random.choice(_DRAW_PROMPTS).format(color=color, shape=shape)
        return Trial(text, inputs, shows=(color, shape))
    if skill == "think":
        thing, color = random.choice(list(RIDDLES.items()))
        text = random.choice(_RIDDLE_PROMPTS).format(shape=shape, thing=thing)
        return Trial(text, {**inputs, "think": True}, shows=(color, shape), says=color)
    if skill == "interleave":
        text = random.choice(_INTERLEAVE_PROMPTS).format(shape=shape)
        return Trial(text, {**inputs, "modality": "interleaved"}, describes=shape)
    # A source has smooth or hard edges, and is sometimes larger than the model takes.
    scale = random.choice((1, 1, 1, 4))
    scaled = replace(figure, x=scale * figure.x, y=scale * figure.y, size=scale * figure.size)
    source = draw(scaled, scale * SIDE, smooth=random.random() < 0.5)
    if skill == "edit":
        color = random.choice([other for other in COLORS if other != figure.color])
        text = random.choice(_EDIT_PROMPTS).format(color=color, shape=shape)
        return Trial(text, inputs, source, (color, shape))
    questions, answer = random.choice(((_COLOR_QUESTIONS, color), (_SHAPE_QUESTIONS, shape)))
    text = random.choice(questions).format(shape=shape)
    return Trial(text, {**inputs, "modality": "text"}, source, says=answer)


def find_faults(generate: Callable[..., Result], skill: str, count: int, seed: int = 0) -> list[str]:
    """Run `count` trials through `generate(text, images=[png_bytes], **inputs)`. Describe each wrong one."""
    return [
        f"{trial.text!r} with seed {trial.inputs['seed']}: {fault}"
        for trial in make_trials(skill, count, seed)
        if (fault := trial.fault(trial.run(generate)))
    ]
