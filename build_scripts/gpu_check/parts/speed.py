"""Times whole requests through `Pipeline`, from the call to the encoded picture."""

import time
from collections.abc import Iterator

import torch

from build_scripts.gpu_check import profiles, timings
from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.workload import Workload
from triton_omni import Pipeline
from triton_omni.api.images import encode
from triton_omni.tools.bench.limits import linear_rate


def measure(workload: Workload, kernels: str, quantize: str | None) -> Iterator[Row]:
    if not workload.can_quantize(quantize):
        yield Row(f"{workload.device_name} has no {quantize}", "", status="skipped")
        return
    config, device = workload.config, workload.device
    targets = timings.targets_for(workload, quantize) if kernels == "fused" else {}
    yield Row("Layers; width", f"{config.transformer.layers}; {config.transformer.width}")
    began = time.perf_counter()
    with workload.start(kernels=kernels, quantize=quantize) as pipeline:
        yield Row("Start, with the weights, the kernels and the graphs", time.perf_counter() - began, "s")
        yield from timings.pictures(workload, pipeline, ("large draw", "small draw", "small edit"), targets)
        yield from timings.questions(workload, pipeline, targets)
        yield timings.sampling(workload, pipeline)
        if workload.on_gpu:
            yield Row("Peak memory, with the pool", torch.cuda.max_memory_allocated(device) / 1e9, "GB")
            rate = linear_rate(config.transformer, 2 * config.latent_grid**2, device, torch.bfloat16)
            yield Row("The card's best bfloat16 matrix-multiply rate", rate / 1e12, "TFLOP/s")
        yield from _profiles(workload, pipeline)  # This comes last, as the profiler slows all later launches.


def _profiles(workload: Workload, pipeline: Pipeline) -> Iterator[Row]:
    text, source = workload.prompt(), encode(workload.picture(workload.side), "png")

    def draw(more: int) -> object:
        return workload.draw(pipeline, workload.side, 2 + more, text, cfg_interval=(0, 1))

    def ask(more: int) -> object:
        return workload.ask(pipeline, text, images=[source], max_tokens=2 + more)

    ask(0)  # This puts the picture into the span cache.
    yield from profiles.one_step(f"A guided {workload.side}² step", draw, 2, workload.on_gpu)
    yield from profiles.one_step("A decoding step of one row", ask, workload.tokens // 12, workload.on_gpu)
