"""One finding of a part, which becomes a line of the table and an entry of the JSON report."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["", "ok", "missed", "skipped", "NO TIME", "FAILED"]  # A plain measurement has no status.


@dataclass(frozen=True)
class Row:
    name: str
    value: float | str
    unit: str = ""
    status: Status = ""
    note: str = ""

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else f"{self.value:.4g}"
        return f"  {self.status:<8}{self.name:<72} {f'{value} {self.unit}':<16} {self.note}".rstrip()


def against(name: str, value: float, unit: str, target: float | None, *, at_least: bool = False) -> Row:
    """Compare a speed with its target. A miss is no failure, as a card can be shared or throttled."""
    if target is None:
        return Row(name, value, unit)
    met = value >= target if at_least else value <= target
    return Row(name, value, unit, "ok" if met else "missed", f"target {target:g}")
