"""Ways to hold a store's calls back, and to see what follows."""

import threading
from collections import Counter

from triton_omni.api.errors import StageFailed
from triton_omni.runtime.metrics import Metric, Metrics


def failure(call, *arguments, **keywords):
    """The text of the call's error, or nothing."""
    try:
        call(*arguments, **keywords)
    except StageFailed as error:
        return error.detail
    return ""


class Hold:
    """While it is on, calls of one method of one store wait before they start."""

    def __init__(self, store, method):
        self.caught, self._passage, original = [], threading.Event(), getattr(store, method)

        def held(*arguments, **keywords):
            if not self._passage.is_set():
                self.caught.append(arguments)
                assert self._passage.wait(60)
            return original(*arguments, **keywords)

        setattr(store, method, held)

    def lift(self):
        self._passage.set()


class Counts(Metrics):
    def __init__(self):
        self._lock, self._totals = threading.Lock(), Counter()

    def record(self, metric, value=1, **labels):
        with self._lock:
            self._totals[metric] += value

    @property
    def stale(self):
        return self._totals[Metric.STALE_COMPLETIONS_TOTAL]


def wait_for_losers():
    """Until every race's thread has ended."""
    for thread in threading.enumerate():
        if thread.name == "kv-race":
            thread.join(30)
            assert not thread.is_alive()
