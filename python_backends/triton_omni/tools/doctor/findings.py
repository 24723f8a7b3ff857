"""What a check reports."""

from dataclasses import dataclass
from enum import Enum


class Verdict(Enum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    BROKEN = "BROKEN"


@dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    verdict: Verdict = Verdict.OK

    def __str__(self) -> str:
        return f"{self.verdict.value:<8} {self.subject:<16} {' '.join(self.detail.splitlines())}"
