"""Allocates the blocks of the KV pool. It keeps a job's blocks adjacent if it can, which saves a gather."""

import re
from collections.abc import Iterable

_FREE = b"\1"
_FREE_RUN = re.compile(_FREE + b"+")


class BlockPool:
    """A block returns to the pool when its last holder lets go."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = bytearray(_FREE * size)
        self._holders: dict[int, int] = {}

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - self.in_use

    def allocate(self, count: int, most: int = 0, avoid: Iterable[range] = ()) -> tuple[int, ...]:
        """Allocate `count` blocks, if possible with room to grow to `most` and outside the `avoid` ranges."""
        most, spare = max(count, most), self._free.copy()
        for room in avoid:
            spare[room.start : room.stop] = bytes(len(spare[room.start : room.stop]))
        start = spare.find(_FREE * most)  # lowest first, so that the pool's far end stays untouched
        if start < 0:
            longest = max((range(*run.span()) for run in _FREE_RUN.finditer(self._free)), key=len)
            if len(longest) < count:
                return tuple(self._take(self._free.index(_FREE)) for _ in range(count))
            # The job before this run grows into it too, so leave that job half of the spare blocks.
            start = longest.stop - min(most, (len(longest) + count) // 2)
        return tuple(map(self._take, range(start, start + count)))

    def extend(self, blocks: tuple[int, ...]) -> tuple[int, ...]:
        """Add the adjacent block if it is free, or else the last free one, which least hinders other jobs."""
        following = blocks[-1] + 1
        is_free = following < self.size and self._free[following]
        return (*blocks, self._take(following if is_free else self._free.rindex(_FREE)))

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._free[block] = True

    def _take(self, block: int) -> int:
        self._free[block], self._holders[block] = False, 1
        return block
