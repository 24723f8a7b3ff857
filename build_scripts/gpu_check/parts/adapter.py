"""Compares a LoRA adapter that a request picks with the same adapter merged into the weights."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.verdicts import nearer, same_bytes
from build_scripts.gpu_check.workload import Workload
from triton_omni import Pipeline, Result
from triton_omni.api.adapters import CONFIG_FILE, WEIGHTS_FILE
from triton_omni.tools.bench.models import random_adapter
from triton_omni.tools.bench.target import seconds

RANK, _ALPHA = 64, 32  # The adapter is so strong that its effect is far above bfloat16's rounding.


def compare(workload: Workload) -> Iterator[Row]:
    side, steps, source = workload.side, workload.short_steps, workload.picture(workload.side // 2)
    text = workload.prompt()

    def edit(pipeline: Pipeline, lora: str = "") -> Result:
        """Edit in one unguided step, as steps and guidance magnify rounding. The source is adapted too."""
        inputs = {"images": [source], "cfg_text_scale": 1, "lora": lora, "return_latent": True}
        return workload.draw(pipeline, side // 2, 2, text, **inputs)

    with tempfile.TemporaryDirectory() as folder:
        write_adapter(workload, Path(folder))
        with workload.start(lora=f"style={folder}") as pipeline:
            before, picked, after = (edit(pipeline, lora=name) for name in ("", "style", ""))
            yield same_bytes("An edit without the adapter, before and after one with it", before, after)
            draw = partial(workload.draw, pipeline, side)
            draw(3, lora="style")
            base, taken = (seconds(partial(draw, steps, lora=name)) for name in ("", "style"))
            note = f"{taken / base:.2f} times the {base:.3g} s without"
            yield Row(f"Draw {side}², {steps} steps, with an adapter of rank {RANK}", taken, "s", note=note)
        with workload.start(merge_lora=folder) as pipeline:
            merged = edit(pipeline)
    name = "An edit with it, from the merged weights', as a share of its effect"
    yield nearer(name, picked.latent, merged.latent, than=before.latent)


def write_adapter(workload: Workload, folder: Path, seed: int = 0) -> None:
    generator = torch.Generator(workload.device).manual_seed(seed)
    (folder / WEIGHTS_FILE).write_bytes(random_adapter(workload.config, RANK, generator))
    (folder / CONFIG_FILE).write_text(json.dumps({"r": RANK, "lora_alpha": _ALPHA}))
