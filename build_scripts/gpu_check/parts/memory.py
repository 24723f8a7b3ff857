"""Runs the memory plans of small cards under a cap on the allocator, and measures what offloading costs."""

import gc
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from build_scripts.cards import CARD_GIB
from build_scripts.gpu_check.random_model import RandomPipeline
from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.verdicts import check
from build_scripts.gpu_check.workload import Workload
from triton_omni import Pipeline, Result, Update
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.pipeline.memory.devices import CONTEXT_BYTES
from triton_omni.tools.bench.models import BAGEL_7B
from triton_omni.tools.bench.target import at_once, seconds

# Each case only just fits. It names the card, the quantisation, and whether the plan may offload.
_CASES = ("L4", None, None), ("RTX 4080", "int8", None), ("RTX 4090", "fp8", False)


def plans(workload: Workload) -> Iterator[Row]:
    for card, quantize, offload in _CASES:
        if workload.can_quantize(quantize):
            yield from _on_a_small_card(workload, card, quantize, offload)


def _on_a_small_card(
    workload: Workload, card: str, quantize: str | None, offload: bool | None
) -> Iterator[Row]:
    """Run an edit with all 28 layers. A CPU has no allocator to cap, and runs its small model."""
    name, side = f"A {workload.side}² edit in {quantize or 'bfloat16'}, planned for an {card}", workload.side
    if not _cap(workload, card):
        yield Row(name, "", status="skipped", note="the card is smaller")
        return
    config, updates = BAGEL_7B if workload.on_gpu else workload.config, list[Update]()
    pipeline = _pipeline_for(card, workload, config, quantize=quantize, offload=offload)
    with pipeline:
        # The second round meets the first one's resident spans and the gaps that it left in the allocator.
        for _ in range(2):
            edit = partial(workload.draw, pipeline, side, 3, images=[workload.picture(side)])
            at_once(
                partial(edit, previews=1, on_update=updates.append),
                partial(workload.ask, pipeline, images=[workload.picture(side)], temperature=1, top_p=0.9),
            )
        yield Row(name, "offloaded" if pipeline.settings.offload else "not offloaded", note="beside a chat")
    shown = sum(update.event == "preview" for update in updates)
    yield check("    previews, of 2", shown, shown == 2)
    yield from _peak(workload, card, "    its peak, loading included")


def _pipeline_for(card: str, workload: Workload, config: BagelConfig, **settings: object) -> RandomPipeline:
    """Plan the memory as a server would, in which Triton has a CUDA context too."""
    return RandomPipeline(config, workload.device, device_memory=_for_torch(card) + CONTEXT_BYTES, **settings)


def offloading(workload: Workload) -> Iterator[Row]:
    """Compare pictures drawn with the image expert offloaded under a cap with those drawn normally."""
    text, steps = workload.prompt(), workload.short_steps
    sides = workload.side, workload.side // 2

    def run(pipeline: Pipeline) -> list[tuple[Result, float]]:
        with pipeline:
            draw = partial(workload.draw, pipeline)
            return [
                (draw(side, 3, text, return_latent=True), seconds(partial(draw, side, steps)))
                for side in sides
            ]

    _cap(workload, "L4")
    offloaded = run(_pipeline_for("L4", workload, workload.config, offload=True))
    yield from _peak(workload, "L4", "Peak memory, offloaded, loading included")
    _cap(workload, None)
    for side, (found, taken), (expected, base) in zip(sides, offloaded, run(workload.start()), strict=True):
        same = np.array_equal(found.latent, expected.latent) and found.image_bytes == expected.image_bytes
        yield check(f"A picture of {side}², offloaded and not", "same bytes" if same else "differs", same)
        note = f"{taken / base:.2f} times the {base:.3g} s without"
        yield Row(f"Draw {side}², {steps} steps, offloaded", taken, "s", note=note)


def _for_torch(card: str) -> int:
    return int(CARD_GIB[card] * 2**30) - 2 * CONTEXT_BYTES


def _peak(workload: Workload, card: str, name: str) -> Iterator[Row]:
    if workload.on_gpu:
        peak = torch.cuda.max_memory_allocated(workload.device) / 1e9
        yield Row(name, peak, "GB", note=f"torch was capped at {_for_torch(card) / 1e9:.2f}")


def _cap(workload: Workload, card: str | None) -> bool:
    """Free the last pipeline, and cap torch at what `card` would leave it. Return whether that fits here."""
    gc.collect()
    if not workload.on_gpu:
        return True
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(workload.device)
    total = torch.cuda.mem_get_info(workload.device)[1]
    size = _for_torch(card) if card else total
    torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0), workload.device)
    return size <= total
