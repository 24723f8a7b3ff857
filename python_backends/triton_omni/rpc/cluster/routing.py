"""A pure state machine that decides which replica gets which job."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping

_REMEMBERED_SPANS = 4096  # only a hint, so it may outlast what the replicas keep


class Router:
    def __init__(self) -> None:
        self._computed_by: dict[str, str] = {}  # each span's replica, oldest first
        self._turns = itertools.count(1)
        self._last_turn: dict[str, int] = {}

    def keep(self, replica: str, span: str) -> None:
        """Note that `replica` has computed `span`, and need not load it."""
        self._computed_by[span] = replica
        if len(self._computed_by) > _REMEMBERED_SPANS:
            del self._computed_by[next(iter(self._computed_by))]

    def choose(self, jobs: Mapping[str, int], reads: Iterable[str] = ()) -> str:
        """Choose the replica with the fewest `jobs`, then with most of the spans. Ties take turns."""
        resident = Counter(map(self._computed_by.get, reads))
        last = self._last_turn = {name: self._last_turn.get(name, 0) for name in jobs}
        replica = min(jobs, key=lambda name: (jobs[name], -resident[name], last[name]))
        last[replica] = next(self._turns)
        return replica
