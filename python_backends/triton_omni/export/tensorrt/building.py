"""Builds TensorRT plans from the exported ONNX graphs."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from msgspec.structs import astuple

from triton_omni.api.errors import SetupError
from triton_omni.export.graphs import read_metadata
from triton_omni.export.tensorrt import gpu, library
from triton_omni.export.tensorrt.plan_files import Profile, Target, default_folder, write_plan

_log = logging.getLogger(__name__)


def build_plans(
    graphs: Path, profiles: Mapping[str, Profile], device: torch.device, out: Path | None
) -> None:
    """Build a plan for each part that has a profile."""
    if not profiles:
        raise SetupError("the profiles name no part to build")
    exported = {name: read_metadata(graphs / f"{name}.onnx") for name in profiles}  # before the slow work
    for name, metadata in exported.items():
        target = Target(gpu.describe(device), library.version(), metadata.dtype, metadata.fingerprint)
        folder = out or default_folder(metadata.fingerprint, metadata.dtype)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot make {folder}: {error.strerror}") from None
        profile = profiles[name].fitted_to(metadata.part)
        shapes = [(1, metadata.part.channels, side, side) for side in astuple(profile)]
        _log.info("building %s in %s for %s", name, metadata.dtype, target.gpu)
        plan = library.build(graphs / f"{name}.onnx", shapes, device, tf32=metadata.dtype != "float32")
        write_plan(folder / f"{name}.plan", plan, target, profile)
        _log.info("wrote %s", folder / f"{name}.plan")
