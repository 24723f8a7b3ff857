"""Reports the measurements as the lines of a table, as JSON and as plots."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_SIZE, _LEFT, _TOP, _RIGHT, _BOTTOM = (1280, 720), 130, 70, 1200, 610
_TICKS, _HEADROOM = 5, 1.15
_INK, _GRID, _CURVE = "#222222", "#e2e2e2", "#2850dc"


@dataclass(frozen=True)
class Measurement:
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
class Throughput:
    clients: int
    tokens_a_second: float
    latency_s: float  # of the median answer

    def __str__(self) -> str:
        measured = f"{self.tokens_a_second:.4g} tokens/s, {self.latency_s:.3g} s an answer"
        return _row(f"Chats at once: {self.clients}", "", measured)


@dataclass(frozen=True)
class Delivery:
    offered: float  # this and `delivered` are fractions of the capacity
    delivered: float
    refused: int
    timed_out: int

    def __str__(self) -> str:
        lost = f"{self.refused} refused, {self.timed_out} timed out"
        return _row(
            f"Delivered of the capacity, with {self.offered:.2g} offered", f"{self.delivered:.3f}", lost
        )


ReportRow = Measurement | Throughput | Delivery


def _row(name: str, ratio: str, measured: str) -> str:
    return f"{name:<60}{ratio:>8}  {measured}"


HEADING = _row("Measure", "Ratio", "From")


def write_report(folder: Path, setup: Mapping[str, object], results: Sequence[ReportRow]) -> list[Path]:
    loads = [load for load in results if isinstance(load, Throughput)]
    figures = [
        {**asdict(figure), "ratio": figure.ratio} for figure in results if isinstance(figure, Measurement)
    ]
    document = {"setup": setup, "figures": figures, "loads": [asdict(load) for load in loads]}
    deliveries = [each for each in results if isinstance(each, Delivery)]
    written = [folder / "bench.json"]
    written[0].write_text(json.dumps({**document, "deliveries": [*map(asdict, deliveries)]}, indent=2) + "\n")
    if points := [(load.tokens_a_second, load.latency_s, str(load.clients)) for load in loads]:
        axes = "Tokens a second, all clients together", "Seconds for an answer, with the number of clients"
        written.append(folder / "bench.png")
        _plot(points, *axes).save(written[-1])
    if points := [(each.offered, each.delivered, f"{each.delivered:.0%}") for each in deliveries]:
        written.append(folder / "overload.png")
        _plot(points, "Pictures offered, over the capacity", "Delivered in time, over the capacity").save(
            written[-1]
        )
    return written


def _plot(points: Sequence[tuple[float, float, str]], x_title: str, y_title: str) -> Image.Image:
    plot = Image.new("RGB", _SIZE, "white")
    pen, font = ImageDraw.Draw(plot), ImageFont.load_default(22)
    x_end, y_end = _axis_end(max(x for x, _, _ in points)), _axis_end(max(y for _, y, _ in points) or 1)

    def place(x: float, y: float) -> tuple[float, float]:
        return _LEFT + x / x_end * (_RIGHT - _LEFT), _BOTTOM - y / y_end * (_BOTTOM - _TOP)

    for tick in range(_TICKS + 1):
        values = x_end * tick / _TICKS, y_end * tick / _TICKS
        x, y = place(*values)
        pen.line([(x, _TOP), (x, _BOTTOM)], _GRID, 2)
        pen.line([(_LEFT, y), (_RIGHT, y)], _GRID, 2)
        pen.text((x, _BOTTOM + 12), f"{values[0]:g}", _INK, font, "ma")
        pen.text((_LEFT - 12, y), f"{values[1]:g}", _INK, font, "rm")
    pen.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 56), x_title, _INK, font, "ma")
    pen.text((_LEFT, _TOP - 18), y_title, _INK, font, "ld")

    places = [place(x, y) for x, y, _ in points]
    pen.line(places, _CURVE, 4, "curve")
    for (*_, label), (x, y) in zip(points, places, strict=True):
        pen.circle((x, y), 8, _CURVE)
        pen.text((x, y - 14), label, _INK, font, "md")
    return plot


def _axis_end(largest: float) -> float:
    """Choose the end of an axis so that the step between ticks has two significant digits."""
    return _TICKS * float(f"{largest * _HEADROOM / _TICKS:.2g}")
