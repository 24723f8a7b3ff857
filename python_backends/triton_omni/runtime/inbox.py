"""The queue through which a worker's thread hears of everything."""

import queue
from contextlib import suppress
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Inbox(Generic[_Item]):
    def __init__(self) -> None:
        self._items: queue.SimpleQueue[_Item] = queue.SimpleQueue()

    def put(self, item: _Item) -> None:
        self._items.put(item)

    def take_all(self, wait_s: float) -> list[_Item]:
        """Wait at most `wait_s` for one item, and return all that are there."""
        items = []
        with suppress(queue.Empty):
            items.append(self._items.get(timeout=max(wait_s, 0)))
            while True:
                items.append(self._items.get_nowait())
        return items
