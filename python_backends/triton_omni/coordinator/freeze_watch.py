"""Tells a frozen process from a slow one."""

import time

import psutil

FROZEN_S = 10

_LEAST_WORK_S = 0.1  # a thread that only wakes and sleeps again takes less
_LONGEST_GAP_S = 2  # the clock runs on while a container is paused


class FreezeWatch:
    """A process is frozen once it has neither run nor waited for a processor for `FROZEN_S`.

    So a busy host, which only keeps it waiting, never makes it seem so.
    """

    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self._worked_s = 0.0
        self.reset()

    def reset(self) -> None:
        """The process has shown a sign of life."""
        self._still_s, self._checked = 0.0, time.monotonic()

    def is_frozen(self, *, may_sleep: bool = False) -> bool:
        """Call this every second or so. A process that `may_sleep` has no work to do now."""
        try:
            with self.process.oneshot():
                status, worked_s = self.process.status(), sum(self.process.cpu_times()[:2])
        except psutil.NoSuchProcess:
            return False
        is_well = status == psutil.STATUS_RUNNING or (may_sleep and status == psutil.STATUS_SLEEPING)
        if is_well or worked_s - self._worked_s >= _LEAST_WORK_S:
            self._still_s, self._worked_s = 0.0, worked_s
        else:
            self._still_s += min(time.monotonic() - self._checked, _LONGEST_GAP_S)
        self._checked = time.monotonic()
        return self._still_s >= FROZEN_S
