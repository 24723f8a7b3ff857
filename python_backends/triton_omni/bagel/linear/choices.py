"""Keeps a CPU's fastest kernels on disk. Kernels round differently, so a machine times them only once."""

import fcntl
import json
import logging
import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import xxhash

from triton_omni.bagel.linear import cpu_has
from triton_omni.bagel.linear.packed import PackedLinear
from triton_omni.bagel.linear.timing import ROWS, Workload, fastest
from triton_omni.runtime.files import cache_folder

_log = logging.getLogger(__name__)

Kinds = tuple[type[PackedLinear], ...]
Choices = dict[Workload, type[PackedLinear]]

# Not its flags, which change with the operating system and the microcode.
_CPU_MODEL = re.compile(r"^(vendor_id|cpu family|model|model name|CPU implementer|CPU part)\s*: (.*)", re.M)
_INSTRUCTIONS = ("avx2", "avx512", "avx512_bf16", "amx_tile")
_INSTRUCTION_LIMITS = (
    "ATEN_CPU_CAPABILITY",
    "DNNL_MAX_CPU_ISA",
    "FBGEMM_ENABLE_INSTRUCTIONS",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
)


@cache
def chosen(kinds: Kinds, dtype: torch.dtype, threads: int) -> Choices:
    """The fastest for each workload. Where that cannot be kept it is the first, as timings could differ."""
    key = {
        "cpu": _cpu_model(),
        "instructions": [name for name in _INSTRUCTIONS if cpu_has(name)],
        "limits": {name: os.environ[name] for name in _INSTRUCTION_LIMITS if os.environ.get(name)},
        "torch": torch.__version__,
        "threads": threads,
        "dtype": str(dtype),
        "candidates": [kind.__name__ for kind in kinds],
    }
    try:
        path = cache_folder() / "cpu-kernels" / f"{xxhash.xxh3_64_hexdigest(json.dumps(key).encode())}.json"
        # Read before locking, as a filled cache may be read-only.
        choices = _read(path, kinds) or _write_once(path, kinds, dtype, key)
    except OSError as error:
        _log.warning("the CPU's kernels are not chosen by timing, as %s; set XDG_CACHE_HOME", error)
        return dict.fromkeys(ROWS, kinds[0])
    _log.info("the CPU's kernels are %s, from %s", _names(choices), path)
    return choices


def _cpu_model() -> dict[str, str]:
    with suppress(OSError):
        return dict(_CPU_MODEL.findall(Path("/proc/cpuinfo").read_text()))
    return {"model name": platform.processor()}


def _names(choices: Choices) -> dict[Workload, str]:
    return {workload: kind.__name__ for workload, kind in choices.items()}


def _read(path: Path, kinds: Kinds) -> Choices | None:
    by_name = {kind.__name__: kind for kind in kinds}
    with suppress(OSError, ValueError, KeyError, TypeError):
        names = json.loads(path.read_bytes())["kernels"]
        return {workload: by_name[names[workload]] for workload in ROWS}
    return None


def _write_once(path: Path, kinds: Kinds, dtype: torch.dtype, key: object) -> Choices:
    """All workloads at once, while any stage that starts alongside waits and leaves the cores alone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / ".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # it ends with its process
        if choices := _read(path, kinds):
            return choices
        if path.exists() and path.stat().st_size:
            _log.warning("%s is damaged, so the kernels are timed again; results may round differently", path)
        with path.open("w") as file:  # first, as the timing is wasted if this fails
            choices = {workload: fastest(kinds, dtype, workload) for workload in ROWS}
            json.dump({"kernels": _names(choices), "for": key}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        return choices
