"""Decides which request bodies may stay in memory. It has no I/O and no clock."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


@dataclass
class _Body:
    size: int = 0
    arriving: bool = True


class BodyBudget(Generic[_Key]):
    """Large bodies leave an eighth of the capacity to small ones.

    A large body that lacks room takes it from younger ones that are still arriving. If whichever grew last
    were refused instead, uploads that are retried could fail each other for ever.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.large_capacity = capacity - capacity // 8
        self.small_size = capacity // 256
        self.held = 0
        self._held_by_large = 0
        self._bodies: dict[_Key, _Body] = {}  # oldest first

    def open(self, key: _Key) -> None:
        self._bodies[key] = _Body()

    def charge(self, key: _Key, count: int, *, last: bool) -> list[_Key]:
        """Return the bodies that must go, already released: none, this one, or younger ones."""
        body = self._bodies[key]
        self._resize(body, body.size + count)
        body.arriving = not last
        excess = max(self.held - self.capacity, self._held_by_large - self.large_capacity)
        refused = self._make_room(key, excess) if excess > 0 else []
        for other in refused:
            self.release(other)
        return refused

    def release(self, key: _Key) -> None:
        """A body that was refused holds nothing any more."""
        if body := self._bodies.pop(key, None):
            self._resize(body, 0)

    def _make_room(self, key: _Key, excess: int) -> list[_Key]:
        if not self._large_bytes(self._bodies[key]):
            return [key]
        younger = []
        for other, body in reversed(self._bodies.items()):
            if other == key:
                break
            if body.arriving and self._large_bytes(body):
                younger.append(other)
                excess -= body.size
                if excess <= 0:
                    return younger
        return [key]

    def _resize(self, body: _Body, size: int) -> None:
        self.held += size - body.size
        self._held_by_large -= self._large_bytes(body)
        body.size = size
        self._held_by_large += self._large_bytes(body)

    def _large_bytes(self, body: _Body) -> int:
        return body.size if body.size > self.small_size else 0
