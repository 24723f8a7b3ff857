"""A pure state machine that decides which replica gets which job."""

from collections import Counter
from collections.abc import Mapping, Sequence

_REMEMBERED_SPANS = 4096  # only a hint, so it may outlast what the replicas keep


class Router:
    def __init__(self) -> None:
        self._unplaced: dict[str, float] = {}  # in order of arrival, with the time at which each gives up
        self._placed: dict[str, str] = {}
        self._reads: dict[str, Sequence[str]] = {}  # the spans of each unplaced job
        self._computed_by: dict[str, str] = {}  # each span's replica, oldest first
        self._placements = 0
        self._last_placement: dict[str, int] = {}

    @property
    def backlog(self) -> int:
        """Count the jobs that more replicas would start sooner, which is all but one on each replica."""
        return len(self._unplaced) + len(self._placed) - len(set(self._placed.values()))

    def add(self, job_id: str, give_up_at: float, reads: Sequence[str] = ()) -> None:
        self._unplaced[job_id], self._reads[job_id] = give_up_at, reads

    def keep(self, job_id: str, span: str) -> None:
        """The job's replica has computed `span`, and need not load it."""
        self._computed_by[span] = self._placed[job_id]
        if len(self._computed_by) > _REMEMBERED_SPANS:
            del self._computed_by[next(iter(self._computed_by))]

    def remove(self, job_id: str) -> None:
        self._unplaced.pop(job_id, None)
        self._reads.pop(job_id, None)
        self._placed.pop(job_id, None)

    def place(self, usable: Mapping[str, int]) -> list[tuple[str, str]]:
        """Return each waiting job with its replica. `usable` gives each one's load from other fronts."""
        if not (usable and self._unplaced):
            return []
        load = Counter(self._placed.values()) + Counter(usable)
        last = self._last_placement = {name: self._last_placement.get(name, 0) for name in usable}
        placed = []
        for job_id in self._unplaced:
            resident = Counter(map(self._computed_by.get, self._reads.pop(job_id)))
            # Replicas that tie take turns.
            replica = min(usable, key=lambda name: (load[name], -resident[name], last[name]))
            self._placements += 1
            load[replica], last[replica] = load[replica] + 1, self._placements
            placed.append((job_id, replica))
        self._unplaced.clear()
        self._placed.update(placed)
        return placed

    def overdue(self, now: float) -> list[str]:
        """Return the jobs that have waited too long for a replica. They stay until they are removed."""
        return [job_id for job_id, give_up_at in self._unplaced.items() if give_up_at <= now]
