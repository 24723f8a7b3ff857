"""Two stores at once. Each copy goes to both, and the first that is complete and checked wins."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import as_completed
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from triton_omni.api.errors import StageFailed
from triton_omni.jobs.ticket import Blob
from triton_omni.kv.store import Direction, SharedMemoryStore, Store
from triton_omni.runtime.metrics import Metric, Metrics
from triton_omni.runtime.threads import in_thread

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class RacingStore:
    """`near` serves this host alone, and `far` every host.

    The slower copy is not stopped, and can do no harm: a load writes to memory of its own, and a save writes
    to a key that is never used again.
    """

    def __init__(self, near: SharedMemoryStore, far: Store, metrics: Metrics, *, spans_hosts: bool) -> None:
        self._near, self._far, self._metrics, self._spans_hosts = near, far, metrics, spans_hosts
        self._lock, self._warned = threading.Lock(), False
        metrics.record(Metric.STALE_COMPLETIONS_TOTAL, 0)

    def open_key(self) -> str:
        key = self._far.open_key()
        with suppress(StageFailed):  # one store is enough
            self._near.open_key_as(key)
        return key

    def release(self, key: str) -> None:
        self._near.release(key)
        self._far.release(key)

    def require_room(self, size: int) -> None:
        self._near.require_room(size)

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob:
        # The reader may be on another host, where a near copy is of no use.
        near_can_win = not self._spans_hosts
        return self._race("save", lambda store: store.put(key, *parts, label=label), near_can_win)

    def get(self, blob: Blob, label: bytes = b"") -> NDArray[np.uint8]:
        return self._race("load", lambda store: store.get(blob, label), near_can_win=True)

    def close(self) -> None:
        self._near.close()
        self._far.close()

    def _race(self, direction: Direction, copy: Callable[[Store], _Result], near_can_win: bool) -> _Result:
        near, far = (in_thread("kv-race", partial(copy, store)) for store in (self._near, self._far))
        running = {near, far}
        for done in as_completed([near, far]):  # each store bounds its own calls
            running.remove(done)
            if not done.exception() and (near_can_win or done is far):
                for loser in running:
                    loser.add_done_callback(lambda _: self._ignore(direction))
                return done.result()
        return far.result()  # this raises; the near store's error would say little on another host

    def _ignore(self, direction: Direction) -> None:
        self._metrics.record(Metric.STALE_COMPLETIONS_TOTAL)
        with self._lock:
            first, self._warned = not self._warned, True
        if first:
            _log.warning(
                "ignored a late completion of a %s, which lost to the other KV store; "
                "that is normal with two stores, and later ones are only counted",
                direction,
            )
