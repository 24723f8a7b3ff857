"""Compiles the fused kernels for absent GPUs, exactly as a start would, and inspects the binaries."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from triton_omni.bagel.layers.fused import FUSED
from triton_omni.bagel.layers.selection import KernelCheck


@dataclass(frozen=True)
class Binary:
    name: str
    registers: int
    spilled_bytes: int
    loads_128_bits: bool  # It also never loads a single 8-bit or 16-bit value.


def compile_all(check: KernelCheck, architecture: int) -> list[Binary]:
    """Compile every specialisation of every kernel that the check launches."""
    driver, compiled, run = mock.Mock(), {}, JITFunction.run
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    driver.get_current_device.return_value = architecture  # Triton caches kernels by device.
    triton.runtime.driver.set_active(driver)

    def only_compile(kernel: Any, *arguments: object, **options: object) -> None:
        result = run(kernel, *arguments, **{**options, "warmup": True})
        compiled[result.hash] = result

    with mock.patch.object(JITFunction, "run", only_compile):
        for name in check.names:
            list(check.run(FUSED, name))
    return [_read(kernel.name, kernel.asm["cubin"]) for kernel in compiled.values()]


def _read(name: str, cubin: bytes) -> Binary:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        tools = {"PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
        listing = subprocess.run(command, capture_output=True, text=True, check=True, env=tools).stdout
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", listing)
    widths = set(re.findall(r"\bLDG(?:STS)?\.E[.\w]*?\.(128|[US]8|[US]16)\b", listing))
    return Binary(name, int(registers), int(stack), widths == {"128"})
