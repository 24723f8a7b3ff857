"""The CFG join: which spans can start, and whether every branch is whole. A pure state machine."""

from collections.abc import Mapping, Sequence

from triton_omni.jobs.ticket import Prefix, Ticket


class Join:
    def __init__(
        self,
        parents: Sequence[int | None],
        branches: Mapping[str, Sequence[int]],
        cached: Mapping[int, Ticket] | None = None,
    ) -> None:
        self._parents, self._branches = parents, branches
        self._tickets: dict[int, Ticket | None] = {**(cached or {})}  # None: started, but not yet published

    def start_ready(self) -> list[int]:
        """The spans whose prefix has just become whole. Each is returned once."""
        ready = [
            span
            for span, parent in enumerate(self._parents)
            if span not in self._tickets and (parent is None or self._tickets.get(parent))
        ]
        self._tickets.update(dict.fromkeys(ready))
        return ready

    def prefix_of(self, span: int) -> Prefix:
        parent = self._parents[span]
        return () if parent is None else (*self.prefix_of(parent), self._ticket(parent))

    def publish(self, span: int, ticket: Ticket) -> bool:
        """Record a started span's ticket. False means that it already has one, which it keeps."""
        if self._tickets[span] is not None:
            return False
        self._tickets[span] = ticket
        return True

    def branches(self) -> dict[str, Prefix] | None:
        """The only way to the tickets that denoising needs: all of them, or None."""
        if not all(self._tickets.get(span) for path in self._branches.values() for span in path):
            return None
        return {name: tuple(map(self._ticket, path)) for name, path in self._branches.items()}

    def _ticket(self, span: int) -> Ticket:
        ticket = self._tickets[span]
        assert ticket is not None
        return ticket
