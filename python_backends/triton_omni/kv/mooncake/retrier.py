"""How long a caller waits for Mooncake, whose own calls can block for a minute."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from triton_omni.errors import StageFailed
from triton_omni.kv.mooncake.client import Unavailable

_Result = TypeVar("_Result")

_SLOWEST_BYTES_PER_S = 10e6
_LONGEST_S = 60.0
_PAUSE_S = 0.1


class Patience:
    def __init__(self, seconds: float) -> None:
        """`seconds` is how long an outage is ridden out. Bytes to copy add to the wait."""
        self._seconds = seconds
        self._lock, self._bytes_under_way = threading.Lock(), 0

    def run(self, size: int, attempt: Callable[[], _Result]) -> _Result:
        """Repeat `attempt`, which copies `size` bytes, on a thread of its own while it is `Unavailable`."""
        with self._lock:
            self._bytes_under_way += size  # copies share connections, so a small one waits for the others
            limit_s = min(self._seconds + self._bytes_under_way / _SLOWEST_BYTES_PER_S, _LONGEST_S)
        outcome: Future[_Result] = Future()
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
                    raise StageFailed(f"the KV store failed: {reason}")

        def report() -> None:
            try:
                outcome.set_result(persist())
            except Exception as error:
                outcome.set_exception(error)

        try:
            threading.Thread(target=report, name="mooncake-copy", daemon=True).start()
            while not wait([outcome], _PAUSE_S).done:
                if time.monotonic() >= deadline:
                    raise StageFailed(f"the KV store failed: {reason}")
            return outcome.result()
        finally:
            with self._lock:
                self._bytes_under_way -= size
