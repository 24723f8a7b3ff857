"""Measures the memory of the servers that this process has started."""

import shutil
import threading
from collections.abc import Callable

import psutil
import torch

from triton_omni.runtime.threads import in_thread

_SAMPLE_S = 0.01


def servers_host_bytes() -> int:
    """Sum the servers' proportional set sizes, so that a page that several of them map counts once."""
    return sum(process.memory_full_info().pss for process in psutil.Process().children(recursive=True))


class MemoryWatch:
    """Create it while the server is fresh and idle, so that weights and libraries are not counted."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._processes = psutil.Process().children(recursive=True)
        self._idle = self._taken()

    def peak_during(self, work: Callable[[], object]) -> int:
        done = threading.Event()

        def watch() -> int:
            peak = self._taken()
            while not done.wait(_SAMPLE_S):
                peak = max(peak, self._taken())
            return peak

        peak = in_thread("memory-watch", watch)
        try:
            work()
        finally:
            done.set()
        return peak.result() - self._idle

    def _taken(self) -> int:
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            return total - free
        resident = sum(process.memory_info().rss for process in self._processes)
        return int(resident + shutil.disk_usage("/dev/shm").used)
