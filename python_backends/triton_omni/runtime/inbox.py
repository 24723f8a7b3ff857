"""The queue through which a worker's thread hears of everything."""

import queue
from contextlib import suppress
from typing import TypeVar

_Item = TypeVar("_Item")


class Inbox(queue.SimpleQueue[_Item]):
    def take_all(self, wait_s: float) -> list[_Item]:
        """Wait at most `wait_s` for one item, and return all that are there."""
        items = []
        with suppress(queue.Empty):
            items.append(self.get(timeout=max(wait_s, 0)))
            while True:
                items.append(self.get_nowait())
        return items
