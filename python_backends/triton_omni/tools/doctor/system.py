"""Checks the installed software, the GPUs and /dev/shm."""

import platform
import tempfile
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from pathlib import Path

import torch

from triton_omni.api.version import __version__
from triton_omni.bagel.loading.loader import choose_device
from triton_omni.kv.opening import store_budget
from triton_omni.pipeline.memory.devices import refuse_faulty_gpus, wanted_gpus
from triton_omni.pipeline.memory.needs import amount
from triton_omni.runtime.address_space import require_room_for_a_server
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.serving.launcher.installation import find_tritonserver
from triton_omni.settings import Settings
from triton_omni.tools.doctor.findings import Finding, Verdict


def versions() -> Iterator[Finding]:
    yield Finding("triton-omni", f"{__version__}, on Python {platform.python_version()}")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    yield Finding("torch", f"{torch.__version__}, {build}")
    for name in ("numpy", "tritonclient", "triton", "onnx", "tensorrt", "tensorrt-llm"):
        version = _version(name)
        yield Finding(name, version or "not installed", Verdict.OK if version else Verdict.SKIPPED)


def tritonserver() -> Iterator[Finding]:
    require_room_for_a_server()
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


def gpus(settings: Settings) -> Iterator[Finding]:
    refuse_faulty_gpus(settings)
    if wanted_gpus(settings, "cuda"):
        choose_device(None)  # which refuses a GPU that torch cannot use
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


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
