"""Decides which finished spans stay in the store for later requests. It is a pure state machine.

A request's lease covers its whole tree, so it covers every entry that the request pins. The other entries
live in the room that no lease takes, and are evicted when one does. So admission need not know of the cache.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from triton_omni.jobs.ticket import Ticket

MOST_ENTRIES = 16_384  # the budget alone would allow millions of a small model's spans


@dataclass(eq=False)
class _Entry:
    key: bytes
    ticket: Ticket
    parent: "_Entry | None"  # the very span that it was computed after
    adapter: str  # the digest of the one that computed it, if any did
    children: dict[bytes, "_Entry"] = field(default_factory=dict)
    pins: int = 0


@dataclass
class _Holder:
    lease: int
    pinned: dict[bytes, _Entry] = field(default_factory=dict)  # parents before children


class SpanCache:
    """A span's key also depends on all spans before it. A request that pins a span has pinned its parent."""

    def __init__(self, budget: int, store_bytes: int, most_entries: int = MOST_ENTRIES) -> None:
        self._budget, self._most_entries = budget, most_entries
        self._unleased = store_bytes
        self._entries: dict[bytes, _Entry] = {}  # those that can be found; a dropped one may still be pinned
        self._idle: dict[bytes, _Entry] = {}  # unpinned, least recently used first, children before parents
        self._idle_bytes = 0
        self._holders: dict[str, _Holder] = {}
        self._freed: list[str] = []
        self.held_bytes = 0

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def take_freed(self) -> list[str]:
        """Return the store keys that were evicted. They must be released before anyone uses their room."""
        freed, self._freed = self._freed, []
        return freed

    def enter(self, name: str, lease: int, keys: Iterable[bytes]) -> dict[bytes, Ticket]:
        """Make room for a request's `lease`, and pin and return its hits. `keys` lists parents first."""
        holder = self._holders[name] = _Holder(lease)
        for key in keys:
            if entry := self._entries.get(key):
                self._pin(holder, entry)
        self._unleased -= lease
        while self._idle and self._idle_bytes > self._unleased:
            self._evict_oldest()
        return {key: entry.ticket for key, entry in holder.pinned.items()}

    def offer(
        self, name: str, key: bytes, parent_key: bytes | None, ticket: Ticket, adapter: str = ""
    ) -> Ticket | None:
        """Take over a span that has just been computed, and return the ticket to go on with.

        That is another request's if it finished the same span first: two computations may differ, and
        only one can have cached children. None means that the key stays with the request.
        """
        holder, parent = self._holders[name], None
        if parent_key is not None:
            parent = self._entries.get(parent_key)
            if parent is None or parent is not holder.pinned.get(parent_key):
                return None
        if entry := self._entries.get(key):
            self._freed.append(ticket.blob.key)
        elif self._make_room(ticket.blob.size):
            entry = self._entries[key] = _Entry(key, ticket, parent, adapter)
            self.held_bytes += ticket.blob.size
            if parent:
                parent.children[key] = entry
        else:
            return None
        self._pin(holder, entry)
        return entry.ticket

    def drop_pinned(self, name: str) -> None:
        """Forget the spans that a request pinned, and their descendants, as the store has lost one."""
        holder = self._holders[name]
        for entry in holder.pinned.values():
            if self._entries.get(entry.key) is entry:
                self._drop(entry)
        self._unpin_all(holder)

    def drop_adapter(self, digest: str) -> None:
        """Forget the spans that an adapter computed, and their descendants."""
        for entry in [entry for entry in self._entries.values() if entry.adapter == digest]:
            if entry.key in self._entries:
                self._drop(entry)

    def leave(self, name: str) -> None:
        holder = self._holders.pop(name)
        self._unleased += holder.lease
        self._unpin_all(holder)

    def evict_idle(self) -> bool:
        """Return whether there was anything to evict."""
        had_any = bool(self._idle)
        while self._idle:
            self._evict_oldest()
        return had_any

    def _make_room(self, size: int) -> bool:
        pinned_bytes, pinned_count = self.held_bytes - self._idle_bytes, len(self._entries) - len(self._idle)
        if pinned_bytes + size > self._budget or pinned_count >= self._most_entries:
            return False
        while self.held_bytes + size > self._budget or len(self._entries) >= self._most_entries:
            self._evict_oldest()
        return True

    def _evict_oldest(self) -> None:
        self._drop(next(iter(self._idle.values())))

    def _drop(self, entry: _Entry) -> None:
        for child in list(entry.children.values()):
            self._drop(child)
        del self._entries[entry.key]
        if entry.parent:
            del entry.parent.children[entry.key]
        if not entry.pins:
            self._wake(entry)
            self._free(entry)

    def _pin(self, holder: _Holder, entry: _Entry) -> None:
        self._wake(entry)
        entry.pins += 1
        holder.pinned[entry.key] = entry

    def _wake(self, entry: _Entry) -> None:
        if self._idle.pop(entry.key, None):
            self._idle_bytes -= entry.ticket.blob.size

    def _unpin_all(self, holder: _Holder) -> None:
        while holder.pinned:
            key, entry = holder.pinned.popitem()  # the last first, so a parent is more recent than its child
            entry.pins -= 1
            if entry.pins:
                continue
            if self._entries.get(key) is entry:
                self._idle[key] = entry
                self._idle_bytes += entry.ticket.blob.size
            else:
                self._free(entry)

    def _free(self, entry: _Entry) -> None:
        self.held_bytes -= entry.ticket.blob.size
        self._freed.append(entry.ticket.blob.key)
