"""Draws the pictures that the demo model knows: one of three shapes, in one of four colours, on white."""

from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw

SIDE = 64
WHITE = (255, 255, 255)
COLORS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 80, 220), "yellow": (235, 205, 40)}
SHAPES = ("circle", "square", "triangle")
SOURCE_SIZES = (19, 45)

# The things in "a circle the color of grass", and their colours.
RIDDLES = {
    thing: color
    for color, things in {
        "red": ("blood", "a tomato", "a strawberry", "a cherry", "a ruby", "a fire truck", "a stop sign"),
        "green": ("grass", "a leaf", "a frog", "a lime", "an emerald", "a cucumber", "moss"),
        "blue": ("the sky", "the ocean", "the sea", "a sapphire", "a blueberry", "water", "denim"),
        "yellow": ("a banana", "a lemon", "the sun", "a sunflower", "butter", "corn", "gold"),
    }.items()
    for thing in things
}

_SUBPIXELS = 8


@dataclass(frozen=True)
class Figure:
    """A shape in a square box, given by its centre and its side in pixels. A triangle points up."""

    color: str
    shape: str
    x: float
    y: float
    size: float


def random_figure(random: Random, sizes: tuple[float, float] = SOURCE_SIZES, side: int = SIDE) -> Figure:
    """Choose any colour and shape, anywhere inside the picture."""
    size = random.uniform(*sizes)
    x, y = (random.uniform(size / 2, side - size / 2) for _ in range(2))
    return Figure(random.choice(list(COLORS)), random.choice(SHAPES), x, y, size)


def silhouette(figure: Figure, side: int = SIDE, subpixels: int = _SUBPIXELS) -> Image.Image:
    """Return how much of each pixel the figure covers, from 0 to 255. One subpixel gives hard edges."""
    left, top = (round((centre - figure.size / 2) * subpixels) for centre in (figure.x, figure.y))
    right, bottom = (start + max(round(figure.size * subpixels) - 1, 0) for start in (left, top))
    mask = Image.new("L", (side * subpixels, side * subpixels))
    pen = ImageDraw.Draw(mask)
    if figure.shape == "circle":
        pen.ellipse((left, top, right, bottom), 255)
    elif figure.shape == "square":
        pen.rectangle((left, top, right, bottom), 255)
    else:
        pen.polygon([((left + right) / 2, top), (right, bottom), (left, bottom)], 255)
    return mask.reduce(subpixels)


def paint(mask: Image.Image, rgb: tuple[int, int, int]) -> Image.Image:
    picture = Image.new("RGB", mask.size, WHITE)
    picture.paste(rgb, mask=mask)
    return picture


def draw(figure: Figure, side: int = SIDE, *, smooth: bool = True) -> Image.Image:
    return paint(silhouette(figure, side, _SUBPIXELS if smooth else 1), COLORS[figure.color])
