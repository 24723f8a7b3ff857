"""Passes what a `tritonserver` and its models print on to our standard error."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from triton_omni.runtime.repeated_warning import RepeatedWarning
from triton_omni.runtime.threads import spawn

_log = logging.getLogger(__name__)

_HELD_LINES = 2000
# libevent prints this in a tight loop, a million times a second, for as long as the cause lasts.
_NO_DESCRIPTORS = b"[warn] Error from accept() call: Too many open files\n"


class Output:
    """It is held back until `show`, so that a start that fails for a known reason is one line."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._lock = threading.Lock()
        self._held: deque[bytes] | None = deque(maxlen=_HELD_LINES)
        self._warning = RepeatedWarning(_log)
        self._reader = spawn("triton-log", self._read, pipe)

    def show(self, *, past: bool = True) -> None:
        with self._lock:
            held, self._held = self._held or (), None
            _write(held if past else ())

    def wait_for_end(self) -> None:
        self._reader.join(1)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                if line == _NO_DESCRIPTORS:
                    self._warning.log(
                        "tritonserver has no file descriptors left, so new connections to it must wait"
                    )
                    continue
                with self._lock:
                    if self._held is None:
                        _write([line])
                    else:
                        self._held.append(line)


def _write(lines: Iterable[bytes]) -> None:
    with suppress(OSError):  # a closed log must not stop us reading, or Triton would block
        sys.stderr.buffer.writelines(lines)
        sys.stderr.buffer.flush()
