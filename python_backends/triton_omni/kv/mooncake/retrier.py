"""Retries calls to Mooncake, and bounds the wait for them, as one call can block for a minute."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from triton_omni.api.errors import Reason, StageFailed
from triton_omni.kv.mooncake.client import Unavailable
from triton_omni.kv.store import is_abandoned
from triton_omni.runtime.threads import in_thread

_Result = TypeVar("_Result")

_SLOWEST_BYTES_PER_S = 10e6
_LONGEST_S = 60.0
_PAUSE_S = 0.1


class Retrier:
    def __init__(self, seconds: float) -> None:
        """Retry through an outage of `seconds`. The bytes that are being copied extend the time limit."""
        self._seconds = seconds
        self._lock, self._bytes_under_way = threading.Lock(), 0

    def run(self, size: int, attempt: Callable[[], _Result]) -> _Result:
        """Repeat `attempt`, which copies `size` bytes, on a thread of its own while it is `Unavailable`."""
        with self._lock:
            self._bytes_under_way += size  # copies share connections, so a small one waits for the others
            limit_s = min(self._seconds + self._bytes_under_way / _SLOWEST_BYTES_PER_S, _LONGEST_S)
        deadline, reason = time.monotonic() + limit_s, f"Mooncake gave no answer in {limit_s:.0f} s"

        def persist() -> _Result:
            nonlocal deadline, reason
            while True:
                try:
                    return attempt()
                except Unavailable as error:
                    deadline, reason = min(deadline, time.monotonic() + self._seconds), str(error)
                time.sleep(_PAUSE_S)
                if time.monotonic() >= deadline:
                    raise StageFailed(f"the KV store failed: {reason}", Reason.STORE_DOWN)

        try:
            outcome = in_thread("mooncake-copy", persist)
            while not wait([outcome], _PAUSE_S).done:
                if is_abandoned():
                    deadline, reason = 0, "the copy was abandoned"
                if time.monotonic() >= deadline:
                    raise StageFailed(f"the KV store failed: {reason}", Reason.STORE_DOWN)
            return outcome.result()
        finally:
            with self._lock:
                self._bytes_under_way -= size
