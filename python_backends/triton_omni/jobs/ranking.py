"""How a priority rises with waiting, in every queue that has priorities. A pure state machine.

A request's rank starts as its priority, and rises one level whenever a few later requests have passed it by
their rank. So a rare urgent request goes straight to the front, and a stream of them starves nobody.
"""

from dataclasses import dataclass

from triton_omni.api.request import DEFAULT_PRIORITY

PASSES_A_LEVEL = 4


@dataclass
class _Entry:
    priority: int
    passed: int = 0

    @property
    def rank(self) -> int:
        return self.priority - self.passed // PASSES_A_LEVEL


class Ranking:
    """Rank 1 is first."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}  # in order of arrival

    def __getitem__(self, name: str) -> int:
        return self._entries[name].rank

    def add(self, name: str, priority: int) -> None:
        self._entries[name] = _Entry(priority or DEFAULT_PRIORITY)

    def remove(self, name: str, *, served: bool) -> None:
        """A request that was `served` has passed those that came before it and still wait."""
        if served:
            leaving = self._entries[name]
            # Only earlier ones count, or a long queue would rise as a whole and priorities mean nothing.
            for entry in self._entries.values():
                if entry is leaving:
                    break
                entry.passed += leaving.rank < entry.rank
        self._entries.pop(name, None)
