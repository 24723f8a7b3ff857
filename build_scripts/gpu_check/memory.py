"""A 24 GB card's plans under a cap on the allocator, and what offloading costs."""

import gc
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from build_scripts.gpu_check.random_model import RandomPipeline
from build_scripts.gpu_check.report import Row, against
from build_scripts.gpu_check.verdicts import check
from build_scripts.gpu_check.workload import Workload
from triton_omni import Pipeline, Result
from triton_omni.pipeline.memory.devices import CONTEXT_BYTES
from triton_omni.tools.bench.models import BAGEL_7B
from triton_omni.tools.bench.target import seconds

_CARD_BYTES, _PEAK_GB = 24 * 10**9, 22
_CAP_BYTES = _CARD_BYTES - CONTEXT_BYTES


def plans(workload: Workload) -> Iterator[Row]:
    for quantize in filter(workload.can_quantize, (None, "int8", "fp8")):
        yield from _on_a_small_card(workload, quantize)


def _on_a_small_card(workload: Workload, quantize: str | None) -> Iterator[Row]:
    """With all 28 layers. A CPU has no allocator to cap, and runs its small model."""
    name, device = f"A {workload.side}² edit in {quantize or 'bfloat16'}, planned for 24 GB", workload.device
    if not _cap(workload, _CAP_BYTES):
        yield Row(name, "", status="skipped", note="the card is smaller")
        return
    config = BAGEL_7B if workload.on_gpu else workload.config
    pipeline = RandomPipeline(config, device, device_memory=_CARD_BYTES, quantize=quantize)
    with pipeline:
        for _ in range(2):  # the second finds the first's spans resident, and its gaps in the allocator
            workload.draw(pipeline, workload.side, 3, images=[workload.picture(workload.side)])
        yield Row(name, "offloaded" if pipeline.settings.offload else "not offloaded", status="ok")
    yield from _peak(workload, "    its peak, loading included")


def offloading(workload: Workload) -> Iterator[Row]:
    """Pictures with the image expert offloaded under the cap, against those with neither."""
    text, steps = workload.prompt(), workload.short_steps
    sides = workload.side, workload.side // 2

    def run(pipeline: Pipeline) -> list[tuple[Result, float]]:
        with pipeline:
            draw = partial(workload.draw, pipeline)
            return [
                (draw(side, 3, text, return_latent=True), seconds(partial(draw, side, steps)))
                for side in sides
            ]

    _cap(workload, _CAP_BYTES)
    offloaded = run(RandomPipeline(workload.config, workload.device, device_memory=_CARD_BYTES, offload=True))
    yield from _peak(workload, "Peak memory, offloaded, loading included")
    _cap(workload, None)
    for side, (found, taken), (expected, base) in zip(sides, offloaded, run(workload.start()), strict=True):
        same = np.array_equal(found.latent, expected.latent) and found.image_bytes == expected.image_bytes
        yield check(f"A picture of {side}², offloaded and not", "same bytes" if same else "differs", same)
        note = f"{taken / base:.2f} times the {base:.3g} s without"
        yield Row(f"Draw {side}², {steps} steps, offloaded", taken, "s", note=note)


def _peak(workload: Workload, name: str) -> Iterator[Row]:
    if workload.on_gpu:
        yield against(name, torch.cuda.max_memory_allocated(workload.device) / 1e9, "GB", _PEAK_GB)
        reserved = torch.cuda.max_memory_reserved(workload.device) / 1e9
        yield Row("    with the allocator's gaps", reserved, "GB", note=f"capped at {_CAP_BYTES / 1e9:g}")


def _cap(workload: Workload, size: int | None) -> bool:
    """Free the last pipeline, and let torch take at most `size` of a GPU. Return whether it has so much."""
    gc.collect()
    if not workload.on_gpu:
        return True
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(workload.device)
    total = torch.cuda.mem_get_info(workload.device)[1]
    torch.cuda.set_per_process_memory_fraction(min((size or total) / total, 1.0), workload.device)
    return (size or 0) <= total
