"""Contact sheets: the demo model's pictures side by side, each with its request."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

_PICTURE, _MARGIN, _LINE = 192, 20, 20
_COLUMN = _PICTURE + _MARGIN
_INK, _FAINT, _PAPER, _FRAME = "#1f2328", "#59636e", "#f6f8fa", "#d1d9e0"


@dataclass(frozen=True)
class Panel:
    title: str
    prompt: str
    picture: Image.Image
    answer: str = ""
    source: Image.Image | None = None  # shown small, in the picture's corner


def contact_sheet(panels: Sequence[Panel]) -> Image.Image:
    top = _MARGIN + 28 + 2 * _LINE
    answers = [textwrap.wrap(" ".join(panel.answer.split()), 26, max_lines=4) for panel in panels]
    height = top + _PICTURE + 8 + _LINE * max(map(len, answers)) + _MARGIN
    sheet = Image.new("RGB", (_MARGIN + _COLUMN * len(panels), height), _PAPER)
    pen, heading, body = ImageDraw.Draw(sheet), ImageFont.load_default(19), ImageFont.load_default(15)

    def write(lines: Sequence[str], x: int, y: int, color: str) -> None:
        for index, line in enumerate(lines):
            pen.text((x, y + index * _LINE), line, color, body)

    def show(picture: Image.Image, x: int, y: int, side: int) -> None:
        sheet.paste(picture.resize((side, side), Image.Resampling.LANCZOS), (x, y))
        pen.rectangle((x, y, x + side - 1, y + side - 1), outline=_FRAME)

    for column, (panel, answer) in enumerate(zip(panels, answers, strict=True)):
        left = _MARGIN + column * _COLUMN
        pen.text((left, _MARGIN - 4), panel.title, _INK, heading)
        write(textwrap.wrap(f'"{panel.prompt}"', 28, max_lines=2), left, _MARGIN + 24, _FAINT)
        show(panel.picture, left, top, _PICTURE)
        if panel.source:
            show(panel.source, left, top, _PICTURE // 4)
        write(answer, left, top + _PICTURE + 8, _INK)
    return sheet


def contact_grid(rows: Sequence[Sequence[Panel]]) -> Image.Image:
    sheets = [contact_sheet(row) for row in rows]
    size = max(sheet.width for sheet in sheets), sum(sheet.height for sheet in sheets)
    grid, top = Image.new("RGB", size, _PAPER), 0
    for sheet in sheets:
        grid.paste(sheet, (0, top))
        top += sheet.height
    return grid
