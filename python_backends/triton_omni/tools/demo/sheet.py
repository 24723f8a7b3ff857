"""Contact sheets: the demo model's pictures side by side, each with its request."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

_PICTURE, _MARGIN, _LINE = 192, 20, 20
_COLUMN, _HEADER = _PICTURE + _MARGIN, _MARGIN + 28 + 2 * _LINE
_INK, _FAINT, _PAPER, _FRAME = "#1f2328", "#59636e", "#f6f8fa", "#d1d9e0"


@dataclass(frozen=True)
class Panel:
    title: str
    prompt: str
    picture: Image.Image
    answer: str = ""
    source: Image.Image | None = None  # shown small, in the picture's corner


def contact_sheet(rows: Sequence[Sequence[Panel]]) -> Image.Image:
    answer_lines = max(len(_answer(panel)) for row in rows for panel in row)
    height = _HEADER + _PICTURE + 8 + _LINE * answer_lines + _MARGIN
    sheet = Image.new("RGB", (_MARGIN + _COLUMN * max(map(len, rows)), height * len(rows)), _PAPER)
    pen, heading, body = ImageDraw.Draw(sheet), ImageFont.load_default(19), ImageFont.load_default(15)

    def write(lines: Sequence[str], x: int, y: int, color: str) -> None:
        for index, line in enumerate(lines):
            pen.text((x, y + index * _LINE), line, color, body)

    def show(picture: Image.Image, x: int, y: int, side: int) -> None:
        sheet.paste(picture.resize((side, side), Image.Resampling.LANCZOS), (x, y))
        pen.rectangle((x, y, x + side - 1, y + side - 1), outline=_FRAME)

    for row, panels in enumerate(rows):
        for column, panel in enumerate(panels):
            left, top = _MARGIN + column * _COLUMN, row * height
            pen.text((left, top + _MARGIN - 4), panel.title, _INK, heading)
            write(textwrap.wrap(f'"{panel.prompt}"', 28, max_lines=2), left, top + _MARGIN + 24, _FAINT)
            show(panel.picture, left, top + _HEADER, _PICTURE)
            if panel.source:
                show(panel.source, left, top + _HEADER, _PICTURE // 4)
            write(_answer(panel), left, top + _HEADER + _PICTURE + 8, _INK)
    return sheet


def _answer(panel: Panel) -> list[str]:
    return textwrap.wrap(" ".join(panel.answer.split()), 26, max_lines=4)
