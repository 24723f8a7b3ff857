"""Checks whether a kernel's shape, and so its rounding, depends on which jobs share an AR step.

Only the AR stage is tried, as a turn of the DiT stage holds one job.
"""

from collections.abc import Sequence
from dataclasses import replace

from llguidance import LLTokenizer

from build_scripts.gpu_budget.counting import counting
from build_scripts.gpu_budget.steps import fake_runner
from triton_omni.ar.contract import Draw
from triton_omni.ar.processor import LogitsProcessor
from triton_omni.ar.pytorch.messages import ScheduledChunk, Step
from triton_omni.ar.pytorch.padded_runner import BATCH_ROWS
from triton_omni.bagel.layers.kernels import Kernels
from triton_omni.bagel.spec.config import BagelConfig, blocks_for
from triton_omni.jobs.messages import SamplingParams

_GREEDY, _SAMPLED = SamplingParams(2), SamplingParams(2, temperature=0.7, top_p=0.9)
_PROCESSED = SamplingParams(
    2, temperature=0.7, min_p=0.1, repetition_penalty=1.1, prompt_ids=(1, 2), top_logprobs=5
)
# Each entry has a job's context length, number of ids and sampling. A job without ids decodes.
_JOBS = [
    (0, 24, None),
    (9000, 31, None),
    (4902, 40, _GREEDY),
    (0, 1024, _SAMPLED),
    (0, 1, _GREEDY),
    (20, 0, _PROCESSED),
    (5000, 0, _SAMPLED),
    (30_000, 0, _GREEDY),
]


def changed_shapes(config: BagelConfig, kernels: Kernels) -> set[tuple[object, ...]]:
    """Return the kernel shapes that occur only when jobs are batched, or only when they run alone."""
    blocks = blocks_for(config.transformer.context)
    jobs = [
        ScheduledChunk(
            "", tuple(range(blocks)), context, context, (0,) * ids, Draw(params, 0) if params else None
        )
        for context, ids, params in _JOBS
    ]
    crowds = [jobs, jobs[-2:], jobs[-3:] * 5, jobs[-3:-1] * (BATCH_ROWS // 2 + 1)]
    vocabulary = LLTokenizer("byte")  # No job here has a grammar, as a fake token has no value.
    # The last layer differs from the others.
    two_layers = replace(config, transformer=replace(config.transformer, layers=2))
    with fake_runner(two_layers, kernels, blocks) as (runner, pool):

        def shapes(chunks: Sequence[ScheduledChunk]) -> set[tuple[object, ...]]:
            made = (LogitsProcessor.of(chunk.draw and chunk.draw.params, vocabulary) for chunk in chunks)
            runner.processors = {str(n): processor for n, processor in enumerate(made) if processor}
            with counting(pool.kv) as counts:
                runner.run(Step(0, tuple(replace(each, job_id=str(n)) for n, each in enumerate(chunks))))
            return counts.shapes

        alone, changed = {job: shapes([job]) for job in jobs}, set()
        for crowd in crowds:
            changed |= shapes(crowd) ^ {shape for job in crowd for shape in alone[job]}
    return changed
