"""Our metrics on Triton's metrics port."""

import threading
from contextlib import suppress
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_omni.metrics import Metric, Metrics
from triton_omni.serving.wire import Count

_BUCKETS = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 600]

_Key = tuple[Metric, tuple[tuple[str, str], ...]]


class TritonMetrics(Metrics):
    def __init__(self) -> None:
        self._lock = threading.Lock()  # two updates at once from one process crash the server
        self._families = {
            metric: pb_utils.MetricFamily(
                name=metric.full_name,
                description=metric.description,
                kind=getattr(pb_utils.MetricFamily, metric.kind.upper()),
            )
            for metric in Metric
        }
        self._series: dict[_Key, Any] = {}
        self._gauges: dict[_Key, float] = {}

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        key = (metric, tuple(labels.items()))
        # An update passes through /dev/shm. If that is full, losing it is better than failing the work.
        with self._lock, suppress(pb_utils.TritonModelException):
            if not self._families or self._gauges.get(key) == value:
                return
            if key not in self._series:
                buckets = {"buckets": _BUCKETS} if metric.kind == "histogram" else {}
                self._series[key] = self._families[metric].Metric(labels=labels, **buckets)
            if metric.kind == "gauge":
                self._series[key].set(value)
                self._gauges[key] = value
            elif metric.kind == "counter":
                self._series[key].increment(value)
            else:
                self._series[key].observe(value)

    def close(self) -> None:
        with self._lock:
            self._series.clear()  # Triton wants each series gone before its family
            self._families.clear()


class Tally(Metrics):
    """For a local replica, which has no metrics port. Its coordinator collects and reports its counts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[_Key, float] = {}

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        if metric.kind == "counter":
            key = (metric, tuple(labels.items()))
            with self._lock:
                self._counts[key] = self._counts.get(key, 0) + value

    def take(self) -> tuple[Count, ...]:
        with self._lock:
            counts, self._counts = self._counts, {}
        return tuple((metric.name, dict(labels), value) for (metric, labels), value in counts.items())

    def close(self) -> None:
        pass
