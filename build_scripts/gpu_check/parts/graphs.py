"""Compares denoising with and without CUDA graphs: the bytes, the host's time a step, and the total time."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple
from unittest import mock

from build_scripts.gpu_check.report import Row, against
from build_scripts.gpu_check.verdicts import check, same_bytes
from build_scripts.gpu_check.workload import Workload
from triton_omni import Result
from triton_omni.device.graphs import CudaCapture
from triton_omni.dit.denoiser import Denoiser
from triton_omni.tools.bench.target import seconds


class _Drawn(NamedTuple):
    result: Result
    seconds: float
    host_ms: float  # This is the median time that the host takes to queue a step.
    captures: int


def compare(workload: Workload) -> Iterator[Row]:
    side, steps, text = workload.side // 2, workload.short_steps, workload.prompt()
    for quantize in filter(workload.can_quantize, (None, "fp8")):
        name = f"Draw {side}², {steps} steps, in {quantize or 'bfloat16'}"
        launched, replayed = (_draw(workload, text, quantize, graphs) for graphs in (False, True))
        for how, drawn in ("without graphs", launched), ("with graphs", replayed):
            step_ms = drawn.result.info["timings_ms"]["denoise"] / (steps - 1)
            note = f"a step takes {step_ms:.1f} ms, and the host {drawn.host_ms:.1f} to queue it"
            yield Row(f"{name}, {how}", drawn.seconds, "s", note=note)
        yield check(
            "    graphs captured for it", replayed.captures, bool(replayed.captures) == workload.on_gpu
        )
        yield same_bytes("    with graphs and without", replayed.result, launched.result)
        if not workload.on_gpu:  # A CPU has no graphs, so it has run the same code twice.
            continue
        ratio = replayed.seconds / launched.seconds
        yield against("    its time with graphs, over that without", ratio, "", 1)


def _draw(workload: Workload, text: str, quantize: str | None, graphs: bool) -> _Drawn:
    host_ms, advance = list[float](), Denoiser.advance

    def timed(denoiser: Denoiser, turn: range) -> None:
        began = time.perf_counter()
        advance(denoiser, turn)
        host_ms.append(1000 * (time.perf_counter() - began))

    with workload.start(quantize=quantize, cuda_graphs=graphs) as pipeline:
        draw = partial(workload.draw, pipeline, workload.side // 2, workload.short_steps, text)
        with mock.patch.object(
            CudaCapture, "__call__", autospec=True, side_effect=CudaCapture.__call__
        ) as calls:
            draw()  # The first picture of a size takes longer.
            captures = calls.call_count
            calls.reset_mock()  # The mock's recorded calls hold the job's KV.
        with mock.patch.object(Denoiser, "advance", timed):
            result = draw(return_latent=True)
        taken = statistics.median(seconds(draw) for _ in range(workload.repeats))
    return _Drawn(result, taken, statistics.median(host_ms), captures)
