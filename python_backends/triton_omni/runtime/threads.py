"""Daemon threads, so that a stuck call cannot keep a process alive, and the queue that feeds them."""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_EXIT_WAIT_S = 1.0
_copies: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def spawn(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=copy_context().run, args=(target, *arguments), name=name, daemon=True)
    thread.start()
    return thread


def report_crash(error: Exception) -> None:
    """Report `error` as if it had ended a thread. A server then restarts the model."""
    threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, None)))


def spawn_copy(name: str, copy: Callable[[], object]) -> None:
    """Give each copy its own thread, so that a stuck copy delays no other."""
    _copies.add(spawn(name, copy))


@atexit.register
def _join_copies() -> None:
    """Wait for finished copies to free their tensors, because torch aborts if Python exits meanwhile."""
    deadline = time.monotonic() + _EXIT_WAIT_S
    for thread in list(_copies):
        thread.join(max(deadline - time.monotonic(), 0))


def in_thread(name: str, work: Callable[[], _Result]) -> Future[_Result]:
    outcome: Future[_Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    spawn_copy(name, run)
    return outcome


class Inbox(queue.SimpleQueue[_Item]):
    def take_all(self, wait_s: float) -> list[_Item]:
        """Wait at most `wait_s` for one item, and return all that are there."""
        items = []
        with suppress(queue.Empty):
            items.append(self.get(timeout=max(wait_s, 0)))
            while True:
                items.append(self.get_nowait())
        return items
