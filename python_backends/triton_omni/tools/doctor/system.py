"""What is installed, and what the machine has."""

import platform
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch

from triton_omni import __version__
from triton_omni.doctor.findings import Finding, Verdict, amount
from triton_omni.owned_store import store_budget
from triton_omni.run_folder import RunFolder
from triton_omni.serving.installation import find_tritonserver
from triton_omni.settings import Settings

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def versions() -> Iterator[Finding]:
    yield Finding("triton-omni", f"{__version__}, on Python {platform.python_version()}")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    yield Finding("torch", f"{torch.__version__}, {build}")
    for name in ("numpy", "tritonclient", "triton", "onnx", "tensorrt", "tensorrt-llm"):
        version = _version(name)
        yield Finding(name, version or "not installed", Verdict.OK if version else Verdict.SKIPPED)


def tritonserver() -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as scratch:
        binary = Path(find_tritonserver(Path(scratch)).command[0]).resolve()
    stated = binary.parents[1] / "TRITON_VERSION"
    if stated.is_file():
        version = stated.read_text().strip()
    elif "pytriton" in binary.parts:
        version = f"from nvidia-pytriton {_version('nvidia-pytriton')}"
    else:
        version = "of an unknown version"
    yield Finding("tritonserver", f"{version}, at {binary}")


def gpus() -> Iterator[Finding]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        advice = "; check nvidia-smi, and docker's --gpus" if torch.version.cuda else ""
        yield Finding("GPUs", f"torch sees none{advice}", Verdict.SKIPPED)
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        yield Finding(f"cuda:{index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {amount(gpu.total_memory)}")


def shared_memory(settings: Settings, edit_bytes: int) -> Iterator[Finding]:
    with closing(RunFolder()) as folder:
        free, store = folder.free_bytes(), store_budget(settings, folder)
    detail = f"{amount(free)} free; the KV store gets {amount(store)}, and the largest source image needs"
    if store < edit_bytes:
        advice = "enlarge /dev/shm (docker run --shm-size) or kv_store_bytes"
        yield Finding("/dev/shm", f"{detail} {amount(edit_bytes)}; {advice}", Verdict.WARNING)
    else:
        yield Finding("/dev/shm", f"{detail} {amount(edit_bytes)}")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container sees the host's memory; without a limit it reads "max"
        free = min(free, int(_CGROUP_LIMIT.read_text()))
    return free


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
