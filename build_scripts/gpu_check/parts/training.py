"""Checks what a trainer relies on: rollouts, and adapters that are uploaded while the model runs."""

import gc
import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from build_scripts.gpu_check.parts.adapter import RANK, write_adapter
from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.verdicts import check, same_bytes
from build_scripts.gpu_check.workload import Workload
from triton_omni import Pipeline, Result
from triton_omni.bagel.linear.low_rank import Adapter
from triton_omni.device.graphs import CudaCapture
from triton_omni.tools.bench.models import adapter_parameters
from triton_omni.tools.bench.target import at_once, seconds

_NAME, _NOISE_LEVEL, _SWAPS = "policy", 1.3, 6
_DEVIATIONS = 5
_CLIP = 1e-5  # The trainers clip a ratio of probabilities that is further from 1.

Draw = Callable[..., Result]


def compare(workload: Workload) -> Iterator[Row]:
    side, steps, text = workload.side // 2, workload.short_steps + 2, workload.prompt()

    def draw(pipeline: Pipeline, window: tuple[int, int] | None = (1, 2), seed: int = 0) -> Result:
        noise = {"noise_level": _NOISE_LEVEL, "sde_window": window} if window else {}
        return workload.draw(pipeline, side, steps, text, lora=_NAME, seed=seed, return_latent=True, **noise)

    with tempfile.TemporaryDirectory() as folder:
        write_adapter(workload, last := Path(folder))
        with workload.start(lora=f"{_NAME}={last}", cuda_graphs=True) as pipeline:
            own = partial(draw, pipeline)
            alone, others = own(), [partial(own, seed=1), partial(own, None), partial(workload.ask, pipeline)]
            yield same_bytes(
                "A rollout, beside another, a picture and a chat", at_once(*others, own)[-1], alone
            )
            yield _near_a_half(alone)
            yield _recomputed(own((steps - 2, 1)), own(None))
        # This one has no `lora`, as a stage would use that copy instead of reading the upload.
        room = 4 * adapter_parameters(workload.config, RANK) * torch.float32.itemsize
        with workload.start(max_adapter_bytes=room, cuda_graphs=True) as pipeline:
            yield from _swaps(workload, pipeline, partial(draw, pipeline))
            yield Row("    load_adapter", seconds(partial(pipeline.load_adapter, _NAME, last)), "s")
            with mock.patch.object(
                CudaCapture, "__call__", autospec=True, side_effect=CudaCapture.__call__
            ) as captures:
                yield same_bytes(
                    "A rollout with an upload, and with the same file at start", draw(pipeline), alone
                )
            yield check("    graphs captured for it", captures.call_count, captures.called == workload.on_gpu)


def _near_a_half(rollout: Result) -> Row:
    """Each is minus half the mean square of normal noise. NaN fails too."""
    assert rollout.trajectory
    latents, _, log_probs = rollout.trajectory
    distance, limit = float(np.abs(log_probs + 0.5).max()), _DEVIATIONS * math.sqrt(0.5 / latents[0].size)
    return check(
        "    its log-probabilities' distance from -0.5", distance, distance <= limit, f"limit {limit:.2g}"
    )


def _recomputed(rollout: Result, plain: Result) -> Row:
    """Only the last update of `rollout` is noisy. So `plain` left the same latent, and shows the velocity."""
    assert rollout.trajectory
    (before, after), (time,), (log_prob,) = (each.astype(np.float64) for each in rollout.trajectory)
    velocity, variance = (before - plain.latent) / time, _NOISE_LEVEL**2 * time / (1 - time)
    mean = before * (1 - variance / 2) - velocity * time * (1 + variance * (1 - time) / (2 * time))
    distance = float(abs(log_prob + np.mean((after - mean) ** 2) / (2 * variance * time)))
    return check(
        "A log-probability's distance from a recomputed one", distance, distance <= _CLIP, f"limit {_CLIP:g}"
    )


def _swaps(workload: Workload, pipeline: Pipeline, draw: Draw) -> Iterator[Row]:
    held = []
    for seed in range(1, 1 + _SWAPS):
        with tempfile.TemporaryDirectory() as folder:
            write_adapter(workload, Path(folder), seed)
            pipeline.load_adapter(_NAME, folder)
        draw()
        held.append(_held_bytes(workload))
    growth = (held[-1] - held[0]) / (adapter_parameters(workload.config, RANK) * torch.bfloat16.itemsize)
    yield check(f"Growth of memory over {_SWAPS - 1} swaps, in adapters", growth, growth < 1, "limit 1")


def _held_bytes(workload: Workload) -> int:
    """A CPU has no allocator to ask, so there the adapters that are alive are counted."""
    if workload.on_gpu:
        return torch.cuda.memory_allocated(workload.device)
    return sum(each.nbytes for each in gc.get_objects() if type(each) is Adapter)
