"""Measures the memory of the servers that this process has started."""

import shutil
from collections.abc import Callable
from concurrent.futures import wait

import psutil
import torch

from triton_omni.runtime.threads import in_thread

_SAMPLE_S = 0.01


def servers_host_bytes() -> int:
    """Sum the servers' proportional set sizes, so that a page that several of them map counts once."""
    return sum(process.memory_full_info().pss for process in psutil.Process().children(recursive=True))


def peak_during(work: Callable[[], object], device: torch.device) -> int:
    """Return the most bytes that a server takes during `work`, beyond what it holds while idle before."""
    processes = psutil.Process().children(recursive=True)
    peak = idle = _taken(device, processes)
    working = in_thread("measured", work)
    while not wait([working], _SAMPLE_S).done:
        peak = max(peak, _taken(device, processes))
    working.result()
    return peak - idle


def _taken(device: torch.device, processes: list[psutil.Process]) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    resident = sum(process.memory_info().rss for process in processes)
    return int(resident + shutil.disk_usage("/dev/shm").used)
