"""Replaces the image model's VAE and ViT by TensorRT plans."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from triton_omni.api.errors import SetupError, StageFailed
from triton_omni.api.fingerprint import sample_of
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.model.models import ImageModel
from triton_omni.export.tensorrt import gpu
from triton_omni.export.tensorrt.plan_files import REBUILD, Profile, Target, default_folder, read_plan
from triton_omni.export.vision_parts import VisionPart, vision_parts
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

# These only have to catch a wrong plan. In bfloat16, TensorRT and PyTorch round differently.
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
_CHECKED_STEPS = (12, 16)  # of height and of width


def find_tensorrt_plans(
    checkpoint: Checkpoint, settings: Settings, device: torch.device
) -> dict[VisionPart, Path]:
    """Return the plans that the DiT stage will use. A folder that the user named must hold at least one."""
    if settings.tensorrt_plans is not None:
        # Triton's Python takes file names to be ASCII, whatever the locale.
        folder = Path(os.fsdecode(settings.tensorrt_plans.encode(errors="surrogateescape")))
    elif device.type == "cuda":
        folder = default_folder(checkpoint.fingerprint, settings.dtype)
        if not folder.exists():
            folder = default_folder(sample_of(checkpoint.fingerprint), settings.dtype)  # of format 1
    else:
        return {}
    files = {part: folder / f"{part.name}.plan" for part in vision_parts(checkpoint.config)}
    present = {part: file for part, file in files.items() if file.is_file()}
    if settings.tensorrt_plans is not None and not present:
        names = ", ".join(file.name for file in files.values())
        raise SetupError(f"tensorrt_plans is {folder}, which holds none of {names}")
    vit = next((part for part in present if part.module == "vit"), None)
    if vit and settings.offload and device.type == "cuda":
        _log.info("%s is not used, as offloading leaves the ViT no room on the GPU", present[vit])
        del present[vit]
    return present


def use_tensorrt_plans(
    model: ImageModel, plans: dict[VisionPart, Path], fingerprint: str, dtype: str
) -> None:
    """Replace modules by their plans. Raise if a plan's result differs from its module's."""
    if not plans:
        return
    from triton_omni.export.tensorrt import library  # imports onnx, which a stage without plans does not need

    device = model.markers.device
    target = Target(gpu.describe(device), library.version(), dtype, fingerprint)
    for part, path in plans.items():
        plan, profile = read_plan(path, target)
        original = model.get_submodule(part.module)
        planned = _Planned(library.Engine(path.name, plan, device).run, profile, original)
        error = _difference(planned, original, part, profile)
        if not error <= _TOLERANCES[dtype]:
            raise SetupError(
                f"{path} differs from PyTorch by {error:.2g}, over {_TOLERANCES[dtype]:g}; "
                f"{REBUILD}, or remove it to run that part in PyTorch"
            )
        if profile.admits(part.step, part.largest):
            planned.fallback = None
        model.set_submodule(part.module, planned)
        _log.info("%s runs as the TensorRT plan %s, within %.1e of PyTorch", part.name, path, error)


class _Planned(nn.Module):
    def __init__(self, run: Callable[[Tensor], Tensor], profile: Profile, original: nn.Module) -> None:
        super().__init__()
        self._run, self._profile = run, profile
        self.fallback: nn.Module | None = original
        # `Vae` takes the dtype of its inputs from its first parameter.
        self.like = nn.Parameter(next(original.parameters()).new_empty(0), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if self._profile.admits(*x.shape[2:]):
            return self._run(x).to(x.dtype)
        if self.fallback is None:
            raise StageFailed(f"the size {list(x.shape[2:])} is outside the plan's {self._profile}")
        y: Tensor = self.fallback(x)
        return y


@torch.no_grad()
def _difference(planned: _Planned, original: nn.Module, part: VisionPart, profile: Profile) -> float:
    sides = (min(max(steps * part.step, profile.smallest), profile.largest) for steps in _CHECKED_STEPS)
    noise = torch.rand(1, part.channels, *sides, generator=torch.Generator().manual_seed(0))
    x = (2 * noise - 1).to(planned.like)
    actual, expected = planned(x).float(), original(x).float()
    if actual.shape != expected.shape:
        return torch.inf
    return float((actual - expected).norm() / expected.norm())
