"""Measures the speed-up from splitting a picture over all GPUs, or over two cores of a CPU."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import torch

from triton_omni.dit.parallel.share_pass import exchanged_bytes
from triton_omni.tools.bench.limits import Projections
from triton_omni.tools.bench.models import BAGEL_7B
from triton_omni.tools.bench.report import Measurement
from triton_omni.tools.bench.target import BenchTarget, best_seconds, draw

_STEPS = 7
_GUIDED_BRANCHES = 2
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def _projections_alone(target: BenchTarget, patches: int) -> Measurement:
    """Measure the best possible speed-up. Two virtual cores often share one real core or its matrix unit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        config, quantize = target.config.transformer, target.settings.quantize
        seconds = Projections(config, torch.device("cpu"), target.dtype, quantize).seconds
        with ThreadPoolExecutor(2) as pool:
            whole, halves = seconds(patches), max(pool.map(seconds, [patches // 2] * 2))
    finally:
        torch.set_num_threads(threads)
    return Measurement("The same for a pass's projections alone", whole, halves, "s")


def parallel(target: BenchTarget) -> Iterator[Measurement]:
    gpus = torch.cuda.device_count() if target.device("dit").type == "cuda" else 0
    if gpus > 1:
        devices, side = tuple(f"cuda:{index}" for index in range(gpus)), target.config.largest_side
        name, environment = f"A {side}² picture on one GPU, over {gpus}", {}
    else:
        devices, side = ("cpu", "cpu"), target.side
        name, environment = f"A {side}² picture on one rank of one thread, over two", _ONE_THREAD

    def best(ranks: int) -> float:
        placed = {"dit_device": devices[:ranks], "dit_parallel": ranks}
        settings = target.settings.model_copy(update=placed)
        with patch.dict(os.environ, environment), target.serve(settings) as client:
            draw(client, side, 2)  # builds the kernels for these shapes
            return best_seconds(target.repeats, partial(draw, client, side, _STEPS))[0]

    ranks = len(devices)
    if gpus != 1:  # a model and settings for a GPU could take hours on a core, or not load there
        yield Measurement(name, best(1), best(ranks), "s")
    if not gpus:
        yield _projections_alone(target, (side // target.config.latent_stride) ** 2)
    size = exchanged_bytes(
        BAGEL_7B, BAGEL_7B.latent_grid**2, _GUIDED_BRANCHES, ranks, torch.bfloat16.itemsize
    )
    yield Measurement(f"Sent in a guided 1024² step of 7B in bfloat16, {ranks} ranks", size / 1e9, None, "GB")
