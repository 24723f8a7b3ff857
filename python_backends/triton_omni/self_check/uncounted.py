"""Keeps the self-check's copies out of the counters, which are about requests."""

from collections.abc import Iterator
from contextlib import contextmanager

from triton_omni.metrics import Metric, Metrics


class PausableMetrics(Metrics):
    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._paused = metrics, False

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        if not self._paused:
            self._metrics.record(metric, value, **labels)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False
