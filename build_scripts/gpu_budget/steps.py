"""Runs the steps that are counted, with the stages' own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from build_scripts.gpu_budget.counting import Counts, counting
from build_scripts.gpu_budget.fake_cuda import GPU, fake_h100, place
from triton_omni.ar.contract import Draw
from triton_omni.ar.pytorch.messages import ScheduledChunk, Step
from triton_omni.ar.pytorch.padded_runner import PaddedRunner
from triton_omni.ar.pytorch.pool import KvPool
from triton_omni.ar.pytorch.runner import Runner
from triton_omni.bagel.layers.kernels import Kernels
from triton_omni.bagel.model.models import ImageModel, TextModel
from triton_omni.bagel.spec.config import BagelConfig, blocks_for
from triton_omni.device.graphs import eagerly
from triton_omni.dit.denoiser import Denoiser
from triton_omni.dit.guidance import schedule
from triton_omni.dit.pass_graphs import PassGraphs
from triton_omni.dit.span_pass import make_branch_kvs
from triton_omni.jobs.costs import Work
from triton_omni.jobs.messages import DenoiseJob, Guidance, Noise, SamplingParams
from triton_omni.pipeline.memory.needs import step_tokens

_PROMPT_TOKENS, _TIME_POINTS, _SHIFT = 32, 50, 3.0


def guided_step(config: BagelConfig, kernels: Kernels, side: int, *, fp8: bool, graphs: bool) -> Counts:
    """Count a step with two branches. With `graphs`, count the third step, the first that only replays."""
    patches = (side // config.latent_stride) ** 2
    job = DenoiseJob(
        id="",
        request_id="",
        timeout_s=1,
        branches={},
        size=(side, side),
        noise=Noise(0, (), patches * config.latent_size),
        time_points=_TIME_POINTS,
        timestep_shift=_SHIFT,
        guidance=Guidance(4.0, 1.0, (0.4, 1.0), "global", 0.0),
        work=Work(patches, 0, _TIME_POINTS - 1, 0),
        output_keys={},
    )
    with torch.device("meta"):
        model = ImageModel(config)
    times = schedule(_TIME_POINTS, _SHIFT).tolist()  # The host branches on the times, so they cannot be fake.
    with fake_h100():
        prompt = place(model, kernels, fp8).markers.new_empty(config.transformer.kv_shape(_PROMPT_TOKENS))
        gen, cfg_text = make_branch_kvs(model, [([prompt], _PROMPT_TOKENS), ([], 0)], patches)
        make_pass = PassGraphs.on(GPU, step_tokens(config) if graphs else 0).make_pass
        denoiser = Denoiser(job, model, {"gen": gen, "cfg_text": cfg_text}, make_pass)
        with mock.patch.object(denoiser.stepper, "times", times):
            for step in range(3 if graphs else 1):
                with counting(gen.cache) as counts:
                    denoiser.advance(range(step, step + 1))
    return counts


def decoding_step(config: BagelConfig, kernels: Kernels, rows: int, context: int) -> Counts:
    """Count a graph's kernels and the work around it. The rows' blocks alternate, as in a busy pool."""
    blocks = rows * blocks_for(context + 2)
    chunks = [
        ScheduledChunk(
            str(row), tuple(range(row, blocks, rows)), context, context, (), Draw(SamplingParams(2), 0)
        )
        for row in range(rows)
    ]
    with fake_runner(config, kernels, blocks) as (runner, pool), counting(pool.kv) as counts:
        runner.run(Step(0, tuple(chunks)))
    return counts


@contextmanager
def fake_runner(config: BagelConfig, kernels: Kernels, blocks: int) -> Iterator[tuple[Runner, KvPool]]:
    with torch.device("meta"):
        model = TextModel(config)
    with fake_h100():
        pool = KvPool(config.transformer, blocks, GPU, torch.bfloat16)
        with counting(pool.kv):  # Otherwise the runner's first batch would really launch the fused kernels.
            runner = PaddedRunner(place(model, kernels, fp8=False), pool, eagerly)
        yield runner, pool
