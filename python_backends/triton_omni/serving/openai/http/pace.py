"""Tells a slow client from one that stalls or trickles. It has no I/O and no clock."""

_MIN_BYTES_PER_S = 8 << 10
# The rate rises with the size, or a trickle would keep hundreds of megabytes in memory for hours.
_LONGEST_S = 1800  # so a steady upload that takes less than this is always fast enough for its size


class Pace:
    """A client may fall `timeout_s` behind a minimum rate. Being ahead of it earns nothing for later."""

    def __init__(self, timeout_s: float) -> None:
        self.left_s = self._timeout_s = timeout_s
        self._received = 0

    def record(self, count: int, waited_s: float) -> None:
        min_rate = max(_MIN_BYTES_PER_S, self._received / _LONGEST_S)
        self.left_s = min(self._timeout_s, self.left_s - waited_s + count / min_rate)
        self._received += count
