"""A job's seconds by activity, on the device's own clock."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from triton_omni.kv.copies import Mark


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.queued_s = 0.0
        self._device = device
        self._laps: list[tuple[str, Mark, Mark]] = []

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = Mark(self._device)
        yield
        self._laps.append((activity, start, Mark(self._device)))

    def read(self) -> dict[str, float]:
        """Only this waits for the device."""
        seconds = {"queue": self.queued_s}
        for activity, start, end in self._laps:
            seconds[activity] = seconds.get(activity, 0.0) + end.seconds_since(start)
        return seconds
