"""Compares a LoRA adapter that a request picks with the same adapter merged into the weights."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.verdicts import nearer, same_bytes
from build_scripts.gpu_check.workload import Workload
from triton_omni import Pipeline, Result
from triton_omni.api.adapters import CONFIG_FILE, WEIGHTS_FILE
from triton_omni.bagel.files.components import IMAGE_EXPERT, component_of
from triton_omni.bagel.loading.tensor_names import stored_shapes
from triton_omni.bagel.loading.writer import randomise
from triton_omni.tools.bench.target import seconds

_RANK, _ALPHA = 64, 32  # The adapter is so strong that its effect is far above bfloat16's rounding.


def compare(workload: Workload) -> Iterator[Row]:
    side, steps, source = workload.side, workload.short_steps, workload.picture(workload.side // 2)
    text = workload.prompt()

    def edit(pipeline: Pipeline, lora: str = "") -> Result:
        """Edit in one unguided step, as steps and guidance magnify rounding. The source is adapted too."""
        inputs = {"images": [source], "cfg_text_scale": 1, "lora": lora, "return_latent": True}
        return workload.draw(pipeline, side // 2, 2, text, **inputs)

    with tempfile.TemporaryDirectory() as folder:
        _write_adapter(workload, Path(folder))
        with workload.start(lora=f"style={folder}") as pipeline:
            before, picked, after = (edit(pipeline, lora=name) for name in ("", "style", ""))
            yield same_bytes("An edit without the adapter, before and after one with it", before, after)
            draw = partial(workload.draw, pipeline, side)
            draw(3, lora="style")
            base, taken = (seconds(partial(draw, steps, lora=name)) for name in ("", "style"))
            note = f"{taken / base:.2f} times the {base:.3g} s without"
            yield Row(f"Draw {side}², {steps} steps, with an adapter of rank {_RANK}", taken, "s", note=note)
        with workload.start(merge_lora=folder) as pipeline:
            merged = edit(pipeline)
    name = "An edit with it, from the merged weights', as a share of its effect"
    yield nearer(name, picked.latent, merged.latent, than=before.latent)


def _write_adapter(workload: Workload, folder: Path) -> None:
    """Write an adapter that changes every projection of the image expert."""
    generator, factors = torch.Generator(workload.device).manual_seed(0), {}
    for name, shape in stored_shapes(workload.config).items():
        if component_of(name) == IMAGE_EXPERT and len(shape) == 2:
            for side, size in ("A", (_RANK, shape[1])), ("B", (shape[0], _RANK)):
                factor = torch.empty(size, dtype=torch.bfloat16, device=workload.device)
                randomise(name, factor, generator)
                factors[f"{name.removesuffix('.weight')}.lora_{side}.weight"] = factor.cpu()
    save_file(factors, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps({"r": _RANK, "lora_alpha": _ALPHA}))
