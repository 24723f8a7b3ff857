"""Asks NVIDIA's driver about this host's GPUs, without importing torch or creating a CUDA context."""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from triton_omni.api.errors import SetupError

_LIBRARY = "libcuda.so.1"
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # results of cuInit that a host without a GPU has too
_PCI_DEVICES, _NVIDIA, _DISPLAY = Path("/sys/bus/pci/devices"), "0x10de", "0x03"
_ON_THE_CPU = "or give --device cpu to run on the CPU"


class _Driver(NamedTuple):
    gpus: int = 0
    cuda: tuple[int, int] = (0, 0)  # the newest version that the driver supports
    fault: str = ""


def gpu_count() -> int:
    return _ask_driver().gpus


def refuse_unusable_gpu(torch_version: str, torch_cuda: str | None) -> None:
    """Call this if torch sees no GPU. It raises if the driver sees one, as the CPU would be a surprise."""
    refuse_faulty_driver()
    if not (driver := _ask_driver()).gpus:
        return
    major, minor = driver.cuda
    if not torch_cuda:
        cause, way_out = "was built without CUDA", f"install a torch for CUDA {major}"
    elif int(torch_cuda.partition(".")[0]) > major:
        cause, way_out = f"needs CUDA {torch_cuda}", f"update the driver, install a torch for CUDA {major}"
    else:
        cause, way_out = f"for CUDA {torch_cuda} sees none", "check nvidia-smi, update the driver"
    raise SetupError(
        f"this host has a GPU, with a driver for CUDA {major}.{minor}, but PyTorch {torch_version} {cause}; "
        f"{way_out}, {_ON_THE_CPU}"
    )


def refuse_faulty_driver() -> None:
    if (fault := _ask_driver().fault) and not _all_are_hidden():
        raise SetupError(f"{fault}, {_ON_THE_CPU}")


def refuse_card_without_driver() -> None:
    """Raise if the PCI bus has an NVIDIA card that no driver offers. To CUDA, that looks like no GPU."""
    if not (_all_are_hidden() or gpu_count()) and any(map(_is_nvidia_gpu, _PCI_DEVICES.glob("*"))):
        advice = "check nvidia-smi, CUDA_VISIBLE_DEVICES, and that the container or the job was given the GPU"
        raise SetupError(f"this host has an NVIDIA card, but no driver offers it; {advice}, {_ON_THE_CPU}")


def _is_nvidia_gpu(device: Path) -> bool:
    try:
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
    except OSError:
        return False
    return vendor.strip() == _NVIDIA and kind.startswith(_DISPLAY)


def _all_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


@cache
def _ask_driver() -> _Driver:
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        status = _STUB_LIBRARY
    else:
        status = library.cuInit(0)
    if status == _NO_DEVICE:
        return _Driver()
    if status == _STUB_LIBRARY:
        # NVIDIA's images set this variable. Their containers have a driver only if started with a GPU.
        wanted = os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "void", "none")
        fault = "this container is for a GPU, but has no driver; start it with one (docker run --gpus all)"
        return _Driver(fault=fault if wanted else "")
    count, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    if status := status or library.cuDeviceGetCount(ctypes.byref(count)):
        library.cuGetErrorName(status, ctypes.byref(name))
        error = name.value.decode() if name.value else f"error {status}"
        advice = "check nvidia-smi and ulimit -v, reboot if the driver was updated"
        return _Driver(fault=f"NVIDIA's driver fails with {error}; {advice}")
    library.cuDriverGetVersion(ctypes.byref(version))
    return _Driver(count.value, (version.value // 1000, version.value % 1000 // 10))
