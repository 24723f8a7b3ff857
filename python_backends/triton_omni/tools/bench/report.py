"""What was measured, as lines of a table, as JSON and as a plot."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_SIZE, _LEFT, _TOP, _RIGHT, _BOTTOM = (1280, 720), 130, 70, 1200, 610
_TICKS, _HEADROOM = 5, 1.15
_INK, _GRID, _CURVE = "#222222", "#e2e2e2", "#2850dc"


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    baseline: float | None
    unit: str

    @property
    def ratio(self) -> float | None:
        return self.value / self.baseline if self.baseline else None

    def __str__(self) -> str:
        if self.ratio is None:
            return _row(self.name, "", f"{self.value:.4g} {self.unit}")
        return _row(self.name, f"{self.ratio:.3f}", f"{self.value:.4g} over {self.baseline:.4g} {self.unit}")


@dataclass(frozen=True)
class Load:
    clients: int
    tokens_a_second: float
    latency_s: float  # of the median answer

    def __str__(self) -> str:
        measured = f"{self.tokens_a_second:.4g} tokens/s, {self.latency_s:.3g} s an answer"
        return _row(f"Chats at once: {self.clients}", "", measured)


def _row(name: str, ratio: str, measured: str) -> str:
    return f"{name:<60}{ratio:>8}  {measured}"


HEADING = _row("Measure", "Ratio", "From")


def write_report(folder: Path, setup: Mapping[str, object], results: Sequence[Figure | Load]) -> list[Path]:
    loads = [load for load in results if isinstance(load, Load)]
    figures = [{**asdict(figure), "ratio": figure.ratio} for figure in results if isinstance(figure, Figure)]
    document = {"setup": setup, "figures": figures, "loads": [asdict(load) for load in loads]}
    numbers, picture = folder / "bench.json", folder / "bench.png"
    numbers.write_text(json.dumps(document, indent=2) + "\n")
    if not loads:
        return [numbers]
    _plot(loads).save(picture)
    return [numbers, picture]


def _plot(loads: Sequence[Load]) -> Image.Image:
    plot = Image.new("RGB", _SIZE, "white")
    pen, font = ImageDraw.Draw(plot), ImageFont.load_default(22)
    fastest = _axis_end(max(load.tokens_a_second for load in loads))
    slowest = _axis_end(max(load.latency_s for load in loads))

    def place(rate: float, latency: float) -> tuple[float, float]:
        return _LEFT + rate / fastest * (_RIGHT - _LEFT), _BOTTOM - latency / slowest * (_BOTTOM - _TOP)

    for tick in range(_TICKS + 1):
        rate, latency = fastest * tick / _TICKS, slowest * tick / _TICKS
        x, y = place(rate, latency)
        pen.line([(x, _TOP), (x, _BOTTOM)], _GRID, 2)
        pen.line([(_LEFT, y), (_RIGHT, y)], _GRID, 2)
        pen.text((x, _BOTTOM + 12), f"{rate:g}", _INK, font, "ma")
        pen.text((_LEFT - 12, y), f"{latency:g}", _INK, font, "rm")
    pen.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 56), "Tokens a second, all clients together", _INK, font, "ma")
    pen.text((_LEFT, _TOP - 18), "Seconds for an answer, with the number of clients", _INK, font, "ld")

    points = [place(load.tokens_a_second, load.latency_s) for load in loads]
    pen.line(points, _CURVE, 4, "curve")
    for load, (x, y) in zip(loads, points, strict=True):
        pen.circle((x, y), 8, _CURVE)
        pen.text((x, y - 14), str(load.clients), _INK, font, "md")
    return plot


def _axis_end(largest: float) -> float:
    """So that every tick is a number of two digits."""
    return _TICKS * float(f"{largest * _HEADROOM / _TICKS:.2g}")
