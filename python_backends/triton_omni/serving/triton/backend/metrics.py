"""Our metrics on Triton's metrics port."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_omni.api.names import DEFAULT_NAME
from triton_omni.runtime.metrics import Metric, Metrics, SeriesKey

_BUCKETS = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 600]


class TritonMetrics(Metrics):
    def __init__(self, deployment: str, another_serves: Callable[[], bool]) -> None:
        """During a reload, two processes share a model's gauges. Only the one that serves sets them."""
        self._another_serves = another_serves
        self._labels = {} if deployment == DEFAULT_NAME else {"deployment": deployment}
        self._lock = threading.Lock()  # two updates at once from one process crash the server
        self._families = {
            metric: pb_utils.MetricFamily(
                name=metric.full_name,
                description=metric.description,
                kind=getattr(pb_utils.MetricFamily, metric.kind.upper()),
            )
            for metric in Metric
        }
        self._series: dict[SeriesKey, Any] = {}
        self._gauges: dict[SeriesKey, float] = {}
        self._is_closed = False
        # Triton frees a series when any one model drops it, and the others then write into freed memory.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        key = (metric, tuple(labels.items()))
        # An update passes through /dev/shm. If that is full, losing it is better than failing the work.
        with self._lock, suppress(pb_utils.TritonModelException):
            if self._is_closed or self._gauges.get(key) == value:
                return
            if key not in self._series:
                buckets = {"buckets": _BUCKETS} if metric.kind == "histogram" else {}
                self._series[key] = self._families[metric].Metric(labels=labels | self._labels, **buckets)
            if metric.kind == "gauge":
                if not self._another_serves():
                    self._series[key].set(value)
                self._gauges[key] = value
            elif metric.kind == "counter":
                self._series[key].increment(value)
            else:
                self._series[key].observe(value)

    def publish_gauges(self) -> None:
        """Overwrite the values that the previous process left. Call this once this process serves."""
        with self._lock, suppress(pb_utils.TritonModelException):
            for key, value in self._gauges.items():
                self._series[key].set(value)

    def close(self) -> None:
        """Zero the gauges, because their series outlive the model."""
        for metric, labels in list(self._gauges):
            self.record(metric, 0, **dict(labels))
        with self._lock:
            self._is_closed = True
