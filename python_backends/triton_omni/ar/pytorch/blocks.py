"""Who holds which blocks of the KV pool."""

import heapq
from collections.abc import Iterable


class BlockPool:
    """A block returns to the pool when its last holder lets go."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Lowest first: neighbours make runs that need no gathering, and the pool's far end is never touched.
        self._free = list(range(size))
        self._holders: dict[int, int] = {}

    @property
    def in_use(self) -> int:
        return len(self._holders)

    def allocate(self, count: int) -> tuple[int, ...] | None:
        if count > len(self._free):
            return None
        blocks = tuple(heapq.heappop(self._free) for _ in range(count))
        self._holders.update(dict.fromkeys(blocks, 1))
        return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                heapq.heappush(self._free, block)
