"""A job's seconds by activity. One thread uses it at a time."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from triton_omni.device.copies import DeviceEvent

_OPEN_LAPS = 8  # more than two turns have, so the device has finished the older ones


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.queued_s = 0.0
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)
        self._laps: deque[tuple[str, DeviceEvent, DeviceEvent]] = deque()

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """For work that is queued on the device, by the device's own clock."""
        start = DeviceEvent(self._device)
        yield
        self._laps.append((activity, start, DeviceEvent(self._device)))
        self._add_up(leaving=_OPEN_LAPS)

    @contextmanager
    def timing_host(self, activity: str) -> Iterator[None]:
        """For work beside the device's, whose clock would count other jobs' turns."""
        start = time.perf_counter()
        yield
        self._seconds[activity] += time.perf_counter() - start

    def read(self) -> dict[str, float]:
        """This waits for the device."""
        self._add_up(leaving=0)
        return {"queue": self.queued_s, **self._seconds}

    def _add_up(self, leaving: int) -> None:
        while len(self._laps) > leaving:
            activity, start, end = self._laps.popleft()
            self._seconds[activity] += end.seconds_since(start)
