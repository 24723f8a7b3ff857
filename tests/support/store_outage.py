"""A store whose calls fail as Mooncake's do while its master is away, under the real retrier."""

import queue
import threading
from contextlib import contextmanager
from unittest import mock

from triton_omni.api.errors import StageFailed
from triton_omni.kv.mooncake.client import Unavailable
from triton_omni.kv.mooncake.retrier import Retrier

_RIDDEN_OUT_S = 10


class Outage:
    def __init__(self):
        self._tried, self._outcomes = threading.Event(), queue.SimpleQueue()

    def wait_for_a_try(self):
        assert self._tried.wait(60)

    def outcome(self):
        """Why the first call gave up."""
        return self._outcomes.get(timeout=60)

    def call(self, *_, **__):
        try:
            Retrier(_RIDDEN_OUT_S).run(0, self._attempt)
        except StageFailed as error:
            self._outcomes.put(error.detail)
            raise

    def _attempt(self):
        self._tried.set()
        raise Unavailable("the master is away")


@contextmanager
def take_down(store, method):
    with mock.patch.object(store, method, (outage := Outage()).call):
        yield outage
