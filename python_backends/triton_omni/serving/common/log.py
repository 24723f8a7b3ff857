"""Keeps `serve`'s log from blocking or flooding. If its reader falls behind, the oldest lines are dropped."""

import atexit
import io
import logging
import math
import os
import select
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any

from triton_omni.runtime.metrics import Metric, Metrics
from triton_omni.runtime.threads import spawn

_log = logging.getLogger(__name__)

_BACKLOG_BYTES = 4 << 20  # the writing thread can hold as much again
_EXIT_S = 3
_REPEAT_S = 60
_HELD_LINES = 2000
# libevent prints this in a tight loop, a million times a second, for as long as the cause lasts.
_NO_DESCRIPTORS = b"[warn] Error from accept() call: Too many open files\n"


class DroppingWriter(io.RawIOBase):
    """Writes to `descriptor` from its own thread, and reports there how many lines it has dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes, self._is_writing = 0, False
        self._dropped = self._reported = 0
        self._metrics = Metrics()
        spawn("log", self._pass_on)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        with self._changed:
            self._backlog.append(bytes(data))
            self._backlog_bytes += sys.getsizeof(self._backlog[-1])
            while self._backlog_bytes > _BACKLOG_BYTES and len(self._backlog) > 1:
                self._backlog_bytes -= sys.getsizeof(oldest := self._backlog.popleft())
                self._count(oldest)
            self._changed.notify_all()
        return len(data)

    def count_in(self, metrics: Metrics) -> None:
        with self._changed:
            self._metrics = metrics
            metrics.record(Metric.LOG_LINES_DROPPED_TOTAL, self._dropped)

    def wait_until_written(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self._backlog or self._is_writing), timeout_s)

    def _count(self, dropped: bytes) -> None:
        self._dropped += (lines := dropped.count(b"\n"))
        self._metrics.record(Metric.LOG_LINES_DROPPED_TOTAL, lines)

    def _pass_on(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                lines, gap = b"".join(self._backlog), self._dropped - self._reported
                self._backlog.clear()
                self._backlog_bytes, self._is_writing = 0, True
            notice = b"triton-omni: dropped %d log lines, as standard error did not take them\n" % gap
            if gap and not self._send(notice):
                self._reported += gap
            unsent = self._send(lines)
            with self._changed:
                self._count(unsent)
                self._is_writing = False
                self._changed.notify_all()

    def _send(self, data: bytes) -> bytes:
        """Return what a closed pipe or a full disk did not take."""
        rest, room = memoryview(data), select.poll()
        room.register(self._descriptor, select.POLLOUT)
        with suppress(OSError):
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError:
                    room.poll()
        return bytes(rest)


def unblock_stderr() -> None:
    """Replace `sys.stderr` for good, so that neither the last error nor the exit can block."""
    if (blocking := sys.__stderr__) is None or blocking is not sys.stderr:  # an embedding program set its own
        return
    writer = DroppingWriter(os.dup(blocking.fileno()))
    _reopen_without_blocking(blocking.fileno())
    stream: Any = writer  # it needs no buffer in between
    sys.stderr = io.TextIOWrapper(stream, blocking.encoding, blocking.errors, line_buffering=True)
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is blocking:
            handler.setStream(sys.stderr)
    atexit.register(writer.wait_until_written, _EXIT_S)
    atexit.register(sys.stderr.flush)  # added last, to run first


def count_dropped_lines(metrics: Metrics) -> None:
    if isinstance(writer := getattr(sys.stderr, "buffer", None), DroppingWriter):
        writer.count_in(metrics)


def _reopen_without_blocking(descriptor: int) -> None:
    """Unblock native code too, such as gRPC's. Setting the flag in place would also affect our parent."""
    with suppress(OSError):
        if stat.S_ISFIFO(os.fstat(descriptor).st_mode) or os.isatty(descriptor):
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
            os.dup2(own, descriptor)
            os.close(own)


class RepeatedWarning:
    """A warning that is logged at most once a minute, however often its cause recurs."""

    def __init__(self, log: logging.Logger) -> None:
        self._log, self._logged_at = log, -math.inf

    def log(self, message: str, *arguments: object) -> None:
        if time.monotonic() - self._logged_at >= _REPEAT_S:
            self._logged_at = time.monotonic()
            self._log.warning(message, *arguments)


class Output:
    """Forwards Triton's output. It waits for `show`, so that a start with a known failure prints one line."""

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
