"""Where a host's stages will run, and how much memory they may take there."""

import ctypes
import json
import logging
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil

from triton_omni.api.errors import SetupError
from triton_omni.pipeline.memory.needs import amount
from triton_omni.runtime.settings import Settings

_log = logging.getLogger(__name__)

CONTEXT_BYTES = 500_000_000  # of a GPU, for each process that uses it; an estimate

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_PROBE = (
    f"import json, sys; from {__name__} import free_on_gpus; print(json.dumps(free_on_gpus(sys.argv[1:])))"
)
_PROBE_S = 300


@dataclass(frozen=True)
class Devices:
    """Each is named cpu or cuda:N."""

    ar: str | None  # if this host runs the stage
    dit: tuple[str, ...]  # one for each rank of each replica
    memory: dict[str, int]  # lacks a GPU that the host does not have
    host_memory: int | None = None  # free for offloading, unless the plan is for any machine or a sized CPU

    @classmethod
    def of_size(cls, settings: Settings, default: str = "cuda") -> "Devices":
        """Each of `device_memory`, on any machine. `default` is for a stage that has no device."""
        assert settings.device_memory
        ar, dit = _placed(settings, default)
        return cls(ar, dit, dict.fromkeys(filter(None, (ar, *dit)), int(settings.device_memory)))

    @classmethod
    def of_this_host(cls, settings: Settings, *, in_process: bool = False) -> "Devices":
        """A process that asks a GPU keeps a context on it, so by default another is started to ask."""
        ar, dit = _placed(settings, "cuda")
        gpus = sorted({name for name in (ar, *dit) if name and name != "cpu"})
        free = (free_on_gpus if in_process else _ask_apart)(gpus) if gpus and gpu_count() else {}
        default = "cuda" if "cuda:0" in free else "cpu"
        if settings.device_memory:
            sized = cls.of_size(settings, default)
            for name, size in sized.memory.items():
                if size > free.get(name, size):  # not refused, as it is the way past a plan's estimates
                    short = f"{name} has only {amount(free[name])} free, so it may run out"
                    _log.warning("device_memory is %s, but %s", amount(size), short)
            return sized if "cpu" in sized.memory else replace(sized, host_memory=free_on_host())
        ar, dit = _placed(settings, default)
        free["cpu"] = free_on_host()
        return cls(ar, dit, {name: free[name] for name in (ar, *dit) if name and name in free}, free["cpu"])


def _placed(settings: Settings, default: str) -> tuple[str | None, tuple[str, ...]]:
    def full(name: str | None) -> str:
        kind, _, index = (name or default).partition(":")
        return kind if kind == "cpu" else f"cuda:{int(index or 0)}"

    ar = full(settings.ar_device or settings.device) if settings.runs("ar") else None
    return ar, tuple(map(full, settings.dit_ranks))


@cache
def gpu_count() -> int:
    """As the driver sees them, which takes neither torch nor a context."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def free_on_host() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container sees the host's memory; without a limit it reads "max"
        free = min(free, int(_CGROUP_LIMIT.read_text()))
    return free


def free_on_gpus(names: Sequence[str]) -> dict[str, int]:
    """Of those that torch has. What this process's context and torch's cache hold counts as free."""
    import torch

    present = {f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())}
    return {
        name: torch.cuda.mem_get_info(name)[0]
        + torch.cuda.memory_reserved(name)
        - torch.cuda.memory_allocated(name)
        + CONTEXT_BYTES
        for name in names
        if name in present
    }


def _ask_apart(names: Sequence[str]) -> dict[str, int]:
    command = [sys.executable, "-c", _PROBE, *names]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PROBE_S, check=False)
    except subprocess.TimeoutExpired:
        raise SetupError(f"{', '.join(names)} did not answer within {_PROBE_S} s; check nvidia-smi") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        reason = next((line for line in reversed(lines) if "Error" in line), f"exit status {done.returncode}")
        raise SetupError(f"cannot read the free memory of {', '.join(names)}: {reason}")
    free: dict[str, int] = json.loads(done.stdout.splitlines()[-1])
    return free
