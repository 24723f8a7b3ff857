"""From exported graphs to plans."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from triton_omni.errors import SetupError
from triton_omni.export.graphs import read_marks
from triton_omni.trt import gpu, library
from triton_omni.trt.plan_files import Target, default_folder, write_plan
from triton_omni.trt.profiles import Profile

_log = logging.getLogger(__name__)


def build_plans(
    graphs: Path, profiles: Mapping[str, Profile], device: torch.device, out: Path | None
) -> None:
    """Build a plan for each part that has a profile."""
    if not profiles:
        raise SetupError("the profiles name no part to build")
    marked = {name: read_marks(graphs / f"{name}.onnx") for name in profiles}  # before the slow work
    for name, marks in marked.items():
        target = Target(gpu.describe(device), library.version(), marks.dtype, marks.fingerprint)
        folder = out or default_folder(marks.fingerprint, marks.dtype)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot make {folder}: {error.strerror}") from None
        profile = profiles[name].fitted_to(marks.part)
        smallest, usual, largest = (
            (1, marks.part.channels, side, side)
            for side in (profile.smallest, profile.usual, profile.largest)
        )
        _log.info("building %s in %s for %s", name, marks.dtype, target.gpu)
        graph, shapes = graphs / f"{name}.onnx", (smallest, usual, largest)
        plan = library.build(graph, shapes, device, tf32=marks.dtype != "float32")
        write_plan(folder / f"{name}.plan", plan, target, profile)
        _log.info("wrote %s", folder / f"{name}.plan")
