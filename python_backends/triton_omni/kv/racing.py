"""Two stores at once. Each copy goes to both, and the first that is complete and checked wins."""

import logging
import math
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from triton_omni.errors import StageFailed
from triton_omni.kv.ledger import Direction, Ledger, Transfer
from triton_omni.kv.store import SharedMemoryStore, Store
from triton_omni.kv.ticket import Blob
from triton_omni.metrics import Metric, Metrics

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class RacingStore:
    """`near` serves this host alone, and `far` every host.

    A loser is not stopped, and needs no stopping: a load fills memory of its own, and a save a slot whose
    key is never used again.
    """

    def __init__(self, near: SharedMemoryStore, far: Store, metrics: Metrics, *, spans_hosts: bool) -> None:
        self._near, self._far, self._metrics, self._spans_hosts = near, far, metrics, spans_hosts
        self._lock = threading.Lock()  # over the next two
        self._ledger = Ledger(math.inf)  # each store bounds its own calls
        self._warned = False
        metrics.record(Metric.STALE_COMPLETIONS_TOTAL, 0)

    def open_slot(self) -> str:
        key = self._far.open_slot()
        with suppress(StageFailed):  # one store is enough
            self._near.open_slot_as(key)
        return key

    def release(self, key: str) -> None:
        self._near.release(key)
        self._far.release(key)

    def require_room(self, size: int) -> None:
        self._near.require_room(size)

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob:
        # The reader may be on another host, where a near copy is of no use.
        near_can_win = not self._spans_hosts
        return self._race(Direction.SAVE, lambda store: store.put(key, *parts, label=label), near_can_win)

    def get(self, blob: Blob, label: bytes = b"") -> NDArray[np.uint8]:
        return self._race(Direction.LOAD, lambda store: store.get(blob, label), near_can_win=True)

    def close(self) -> None:
        self._near.close()
        self._far.close()

    def _race(self, direction: Direction, copy: Callable[[Store], _Result], near_can_win: bool) -> _Result:
        outcomes: queue.SimpleQueue[tuple[Store, _Result | Exception]] = queue.SimpleQueue()
        with self._lock:
            transfers = [self._ledger.begin("race", direction, now=0) for _ in range(2)]

        def run(store: Store, transfer: Transfer) -> None:
            outcome: _Result | Exception
            try:
                outcome = copy(store)
            except Exception as error:
                outcome = error
            wins = not isinstance(outcome, Exception) and (near_can_win or store is self._far)
            with self._lock:
                in_time = self._ledger.complete(transfer.id)
                if wins:
                    for rival in transfers:
                        self._ledger.complete(rival.id)
            if in_time:
                outcomes.put((store, outcome))
            else:
                self._ignore(transfer)

        for store, transfer in zip((self._near, self._far), transfers, strict=True):
            threading.Thread(target=run, args=(store, transfer), name="kv-race", daemon=True).start()
        failures = {}
        for _ in transfers:
            store, outcome = outcomes.get()
            if isinstance(outcome, Exception):
                failures[store] = outcome
            elif near_can_win or store is self._far:
                return outcome
        raise failures[self._far]  # on another host, the near store lacks everything

    def _ignore(self, transfer: Transfer) -> None:
        self._metrics.record(Metric.STALE_COMPLETIONS_TOTAL)
        with self._lock:
            first, self._warned = not self._warned, True
        if first:
            _log.warning(
                "ignored a late completion of %s %d, which lost to the other KV store; "
                "that is normal with two stores, and later ones are only counted",
                transfer.direction.value,
                transfer.id,
            )
