"""Configures torch's CUDA allocator as the memory plan assumes."""

import os

import torch

from triton_omni.runtime import address_space
from triton_omni.settings.planned import PlannedSettings

_VARIABLES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"


def configure_allocator(settings: PlannedSettings, stage: str, device: torch.device) -> None:
    """Call this before the stage allocates anything. It applies to the whole process."""
    if device.type != "cuda":
        return
    # Expandable segments hardly fragment, but each one reserves address space for the whole GPU.
    if address_space.limit() is None and not any(map(os.environ.get, _VARIABLES)):
        configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)  # from torch 2.10
        (configure or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")
    # torch caches freed blocks until its own allocation fails, even if another process needs the memory.
    if cap := settings.memory_cap(stage, str(device)):
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(cap / total, 1.0), device)
