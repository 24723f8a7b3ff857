"""Adds up a job's seconds by activity. Only one thread at a time may use a stopwatch."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from triton_omni.device.copies import DeviceEvent

_OPEN_LAPS = 8  # this exceeds the laps of two turns, so reading older ones never waits for the device


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.queued_s = 0.0
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)
        self._laps: deque[tuple[str, DeviceEvent, DeviceEvent]] = deque()

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Time work that the block queues on the device, with the device's own clock."""
        start = DeviceEvent(self._device)
        yield
        self._laps.append((activity, start, DeviceEvent(self._device)))
        self._add_up(leaving=_OPEN_LAPS)

    @contextmanager
    def timing_host(self, activity: str) -> Iterator[None]:
        """Time work on the host. The device's clock would also count other jobs' steps."""
        start = time.perf_counter()
        yield
        self._seconds[activity] += time.perf_counter() - start

    def read(self) -> dict[str, float]:
        """Wait for the device, and return the seconds by activity."""
        self._add_up(leaving=0)
        return {"queue": self.queued_s, **self._seconds}

    def _add_up(self, leaving: int) -> None:
        while len(self._laps) > leaving:
            activity, start, end = self._laps.popleft()
            self._seconds[activity] += end.seconds_since(start)
