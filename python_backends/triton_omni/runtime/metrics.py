"""What is measured. Serving reports it on Triton's metrics port; elsewhere it is dropped."""

from enum import Enum
from typing import Literal


class Metric(Enum):
    REQUESTS_IN_FLIGHT = "gauge", "Admitted requests, running or waiting"
    REQUESTS_WAITING = "gauge", "Work that waits for a stage, or for room in the store"
    KV_BLOCKS_IN_USE = "gauge", "Blocks of the AR pool that a job or a copy holds"
    KV_LEASED_BYTES = "gauge", "Bytes of the KV store that requests have reserved"
    SPAN_CACHE_BYTES = "gauge", "Bytes of the KV store that hold spans for later requests"
    REPLICAS = "gauge", "Replicas in other processes or on other hosts that take work"
    REQUESTS_TOTAL = "counter", "Ended requests"
    KV_TRANSFERS_TOTAL = "counter", "Spans copied to or from the KV store"
    KV_TRANSFER_BYTES_TOTAL = "counter", "Bytes of KV copied to or from the store"
    KV_TRANSFER_FAILURES_TOTAL = "counter", "Copies of KV that failed or timed out"
    STALE_COMPLETIONS_TOTAL = "counter", "Completions that came late or twice, and were ignored"
    CACHE_HITS_TOTAL = "counter", "Spans that a request took from the span cache"
    JOBS_DISPLACED_TOTAL = "counter", "Jobs whose replica died, left or could not reach the store"
    STAGE_LATENCY_SECONDS = "histogram", "Time that a successful request spent in each phase"

    def __init__(self, kind: Literal["gauge", "counter", "histogram"], description: str) -> None:
        self.kind, self.description = kind, description

    @property
    def full_name(self) -> str:
        return f"triton_omni_{self.name.lower()}"


class Metrics:
    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        """Set a gauge, add to a counter or observe in a histogram."""
