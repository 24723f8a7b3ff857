"""Draws on one GPU, on two and on all of them. Without a GPU, two CPU ranks run the same code."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.verdicts import check
from build_scripts.gpu_check.workload import Workload
from triton_omni import Result
from triton_omni.pipeline.self_check.verdict import TOLERANCES
from triton_omni.tools.bench.target import seconds


def compare(workload: Workload) -> Iterator[Row]:
    devices = tuple(f"cuda:{index}" for index in range(torch.cuda.device_count())) or ("cpu", "cpu")
    if len(devices) == 1:
        yield Row("There is only one GPU, so NCCL is not tried", "", status="skipped")
        return
    side, text = workload.side, workload.prompt()
    editing = {"images": [workload.picture(side // 2)], "cfg_text_scale": 1}

    def run(group: tuple[str, ...]) -> tuple[Result, float]:
        """Return an edit and a picture's time. The edit has one unguided step, to keep rounding small."""
        with workload.start(dit_device=group, dit_parallel=len(group)) as pipeline:
            edit = workload.draw(pipeline, side // 2, 2, text, return_latent=True, **editing)
            workload.draw(pipeline, side, 3)
            return edit, seconds(partial(workload.draw, pipeline, side, workload.long_steps))

    title, limit = f"Draw {side}², {workload.long_steps} steps", TOLERANCES["bfloat16"]
    alone, alone_s = run(devices[:1])
    yield Row(f"{title}, on one rank", alone_s, "s")
    # The whole group runs in reverse order, as NCCL must also work where a rank's number is not its GPU's.
    for group in dict.fromkeys([devices[:2], devices[::-1]]):
        split, split_s = run(group)
        ranks = f"{len(group)} ranks" + ("" if group == devices[:2] else " in reverse order")
        error = float(np.linalg.norm(split.latent - alone.latent) / np.linalg.norm(alone.latent))
        yield check(f"An edit on {ranks}, from one rank's", error, error <= limit, f"limit {limit:g}")
        yield Row(f"{title}, on {ranks}", split_s, "s", note=f"{alone_s / split_s:.2f} times as fast")
