"""How a command ends on SIGTERM."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def unwind_on_sigterm() -> None:
    """So that a private server is stopped."""
    signal.signal(signal.SIGTERM, _unwind)


@contextmanager
def exiting_at_once_on_sigterm(clean_up: Callable[[], None]) -> Iterator[None]:
    """For a block whose threads would hold up unwinding. An embedding program's own handler is left alone."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous not in (signal.SIG_DFL, _unwind):
        yield
        return

    def end(number: int, _: object) -> None:
        try:
            clean_up()
        finally:
            os._exit(128 + number)

    signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _unwind(number: int, _: object) -> None:
    sys.exit(128 + number)
