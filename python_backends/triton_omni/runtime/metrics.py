"""The list of metrics. A server reports them on Triton's metrics port; elsewhere they are dropped."""

import logging
import threading
from collections.abc import Iterable
from enum import Enum
from typing import Literal

from triton_omni.api.errors import RequestError

_log = logging.getLogger(__name__)


class Metric(Enum):
    REQUESTS_IN_FLIGHT = "gauge", "Admitted requests, running or waiting"
    REQUESTS_WAITING = "gauge", "Work that waits for a stage, or for room in the store"
    KV_BLOCKS_IN_USE = "gauge", "Blocks of the AR pool that a job or a copy holds"
    KV_LEASED_BYTES = "gauge", "Bytes of the KV store that requests have reserved"
    SPAN_CACHE_BYTES = "gauge", "Bytes of the KV store that hold spans for later requests"
    REPLICAS = "gauge", "Replicas in other processes or on other hosts that take work"
    REQUESTS_TOTAL = "counter", "Ended requests"
    OPENAI_ERRORS_TOTAL = "counter", "Errors that the OpenAI port answered with"
    LOG_LINES_DROPPED_TOTAL = "counter", "Lines of the log that standard error did not take"
    KV_TRANSFERS_TOTAL = "counter", "Spans copied to or from the KV store"
    KV_TRANSFER_BYTES_TOTAL = "counter", "Bytes of KV copied to or from the store"
    KV_TRANSFER_FAILURES_TOTAL = "counter", "Copies of KV that failed or timed out"
    STALE_COMPLETIONS_TOTAL = "counter", "Completions that came late or twice, and were ignored"
    PREEMPTIONS_TOTAL = "counter", "AR jobs whose KV was swapped out to make room for others"
    CACHE_HITS_TOTAL = "counter", "Spans that a request took from the span cache"
    JOBS_DISPLACED_TOTAL = "counter", "Jobs whose replica died, left or could not reach the store"
    STAGE_LATENCY_SECONDS = "histogram", "Time that a successful request spent in each phase"

    def __init__(self, kind: Literal["gauge", "counter", "histogram"], description: str) -> None:
        self.kind, self.description = kind, description

    @property
    def full_name(self) -> str:
        return f"triton_omni_{self.name.lower()}"


SeriesKey = tuple[Metric, tuple[tuple[str, str], ...]]
Count = tuple[str, dict[str, str], float]  # a counter's name, its labels and its increase


class Metrics:
    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        """Set a gauge, add to a counter or observe in a histogram."""

    def close(self) -> None:
        pass


class BufferedMetrics(Metrics):
    """Collects the counters of a process that has no metrics port, for a Triton model to report."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[SeriesKey, float] = {}

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        if metric.kind == "counter":
            key = (metric, tuple(labels.items()))
            with self._lock:
                self._counts[key] = self._counts.get(key, 0) + value

    def take(self) -> tuple[Count, ...]:
        with self._lock:
            counts, self._counts = self._counts, {}
        return tuple((metric.name, dict(labels), value) for (metric, labels), value in counts.items())


def record_counts(metrics: Metrics, counts: Iterable[Count]) -> None:
    for name, labels, increase in counts:
        metrics.record(Metric[name], increase, **labels)


def count_failure(metrics: Metrics, request_id: str, modality: str, error: RequestError) -> None:
    """Count and log a failed request. Each admitted sample counts as a request of its own."""
    metrics.record(Metric.REQUESTS_TOTAL, modality=modality, outcome=error.code)
    _log.info("request %s: %s", request_id, error)
