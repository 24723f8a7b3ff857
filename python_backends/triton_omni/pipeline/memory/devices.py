"""Where a host's stages will run, and how much memory they may take there."""

import json
import logging
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from triton_omni.api.errors import SetupError
from triton_omni.device.driver import gpu_count, refuse_card_without_driver, refuse_faulty_driver
from triton_omni.pipeline.memory.needs import amount
from triton_omni.runtime.run_folder import default_store_bytes
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

CONTEXT_BYTES = 500_000_000  # an estimate of the GPU memory that each process's CUDA context takes

_PROBE_S = 300
_OWN_GROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the limit's file, the usage's file, and the prefix of a subtree's statistics.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class Devices:
    """The devices of a host's stages, each named cpu or cuda:N, and the bytes available on each."""

    ar: str | None  # if this host runs the stage
    dit: tuple[str, ...]  # one for each rank of each replica
    memory: dict[str, int]
    host_memory: int | None = None  # free bytes; None for another machine, or for a CPU with device_memory
    default_store_bytes: int = 0

    @classmethod
    def of_size(cls, settings: Settings, default: str = "cuda") -> "Devices":
        """Assume that each device has `device_memory`. A stage without a device is placed on `default`."""
        assert settings.device_memory
        ar, dit = _placed(settings, default)
        return cls(ar, dit, dict.fromkeys(filter(None, (ar, *dit)), int(settings.device_memory)))

    @classmethod
    def of_this_host(cls, settings: Settings, *, in_process: bool = False) -> "Devices":
        """Measure the free memory. By default a child process asks, as asking leaves a context on the GPU."""
        refuse_faulty_gpus(settings)
        default = "cuda" if gpu_count() else "cpu"
        gpus = wanted_gpus(settings, default)
        free = (free_on_gpus if in_process else _ask_apart)(gpus) if gpus else {}
        host = {"host_memory": free_on_host(), "default_store_bytes": default_store_bytes()}
        if settings.device_memory:
            sized = cls.of_size(settings, default)
            for name, size in sized.memory.items():
                if size > free.get(name, size):  # only a warning, as users may override the estimates
                    short = f"{name} has only {amount(free[name])} free, so it may run out"
                    _log.warning("device_memory is %s, but %s", amount(size), short)
            return sized if "cpu" in sized.memory else cls(sized.ar, sized.dit, sized.memory, **host)
        ar, dit = _placed(settings, default)
        free["cpu"] = host["host_memory"]
        return cls(ar, dit, {name: free[name] for name in (ar, *dit) if name}, **host)


def refuse_faulty_gpus(settings: Settings) -> None:
    """Raise if a stage may use a GPU and the driver is broken. The demo model may run without a driver."""
    if wanted_gpus(settings, "cuda"):
        refuse_faulty_driver()
        if settings.model is not None:
            refuse_card_without_driver()


def wanted_gpus(settings: Settings, default: str) -> list[str]:
    ar, dit = _placed(settings, default)
    return sorted({name for name in (ar, *dit) if name and name != "cpu"})


def _placed(settings: Settings, default: str) -> tuple[str | None, tuple[str, ...]]:
    def full(name: str | None) -> str:
        kind, _, index = (name or default).partition(":")
        return kind if kind == "cpu" else f"cuda:{int(index or 0)}"

    ar = full(settings.ar_device or settings.device) if settings.runs("ar") else None
    return ar, tuple(map(full, settings.dit_ranks))


def free_on_gpus(names: Sequence[str]) -> dict[str, int]:
    """Return each GPU's free bytes. This process's context and torch's cache count as free."""
    import torch

    from triton_omni.bagel.loading.loader import choose_device

    free = {}
    for name in names:
        device = choose_device(name)
        try:
            torch.ones(1, device=device)  # a build may lack the kernels for this kind of GPU
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise SetupError(f"PyTorch {torch.__version__} cannot compute on {name}: {cause}") from None
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free[name] = torch.cuda.mem_get_info(device)[0] + cached + CONTEXT_BYTES
    return free


def _ask_apart(names: Sequence[str]) -> dict[str, int]:
    command = [sys.executable, "-c", f"from {__name__} import _answer_apart; _answer_apart()", *names]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PROBE_S, check=False)
    except subprocess.TimeoutExpired:
        raise SetupError(f"{', '.join(names)} did not answer within {_PROBE_S} s; check nvidia-smi") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        reason = next((line for line in reversed(lines) if "Error" in line), f"exit status {done.returncode}")
        raise SetupError(f"cannot read the free memory of {', '.join(names)}: {reason}")
    answer: dict[str, int] | str = json.loads(done.stdout.splitlines()[-1])
    if isinstance(answer, str):
        raise SetupError(answer)
    return answer


def _answer_apart() -> None:
    try:
        print(json.dumps(free_on_gpus(sys.argv[1:])))
    except SetupError as error:
        print(json.dumps(str(error)))


def free_on_host() -> int:
    """Return the free host memory. A container sees all of it, but is killed at its cgroup's limit."""
    return max(min([psutil.virtual_memory().available, *_free_in_cgroups()]), 0)


def _free_in_cgroups() -> Iterator[int]:
    """Yield the free bytes of our cgroup and its parents. A container mounts only the topmost of them."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        own = PurePosixPath(name.lstrip("/"))
        for group in (own, *own.parents) if controller in _FILES else ():
            with suppress(OSError, ValueError):  # without a limit, it reads "max"
                yield _free_in(_CGROUPS / controller / group, *_FILES[controller])


def _free_in(group: Path, limit: str, usage: str, prefix: str) -> int:
    statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    reclaimable = sum(int(statistics.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
    return int((group / limit).read_text()) - int((group / usage).read_text()) + reclaimable
