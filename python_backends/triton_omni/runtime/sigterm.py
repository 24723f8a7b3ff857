"""How a command ends on SIGTERM, and on the SIGHUP of a terminal that has gone."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


def ending_signals() -> list[signal.Signals]:
    """Under `nohup`, SIGHUP is ignored and must stay so."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM] if is_ignored else [signal.SIGTERM, signal.SIGHUP]


def unwind_on_sigterm() -> None:
    """Raise `SystemExit` on these signals, so that clean-up code stops a private server."""
    for number in ending_signals():
        signal.signal(number, _unwind)


@contextmanager
def exiting_at_once_on_sigterm(clean_up: Callable[[], None]) -> Iterator[None]:
    """Exit without unwinding, which the block's threads would delay. An embedding program's handler stays."""

    def end(number: int, _: object) -> None:
        try:
            clean_up()
        finally:
            os._exit(128 + number)

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in ending_signals():
                if signal.getsignal(number) in (signal.SIG_DFL, _unwind):
                    handlers.callback(signal.signal, number, signal.signal(number, end))
        yield


def _unwind(number: int, _: object) -> None:
    # The shell and the kernel each send a SIGHUP, and the second would cut the clean-up short.
    signal.signal(signal.SIGHUP, lambda *_: None)
    sys.exit(128 + number)
