"""Picks a step's tokens from its logits, as the jobs' samplers have prepared them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triton_omni.ar.contract import Draw
from triton_omni.ar.processor import LogitsProcessor
from triton_omni.device.copies import upload
from triton_omni.jobs.messages import SamplingParams

SAMPLED_ROWS = 16  # a GPU samples so few rows at a time, as each of them sorts the whole vocabulary
_GREEDY = Draw(SamplingParams(1), 0)


def sample_step(
    logits: Tensor,
    draws: Sequence[Draw],
    processors: Sequence[LogitsProcessor | None],
    at_a_time: int | None = None,
) -> Tensor:
    """Sample rows as `sample_rows` does. Those with a processor go apart, as it computes in float32."""
    plain = [_GREEDY if processor else draw for draw, processor in zip(draws, processors, strict=True)]
    tokens, size = sample_rows(logits, plain, at_a_time), at_a_time or 1
    apart = [(row, processor) for row, processor in enumerate(processors) if processor]
    for group in (apart[start : start + size] for start in range(0, len(apart), size)):
        rows = [processor.process(logits[row]) for row, processor in group]
        padded = torch.stack(rows + rows[-1:] * (size - len(rows)))
        picked = sample_rows(padded, [draws[row] for row, _ in group], at_a_time)
        for (row, processor), token in zip(group, picked.split(1), strict=False):
            tokens[row : row + 1] = token
            processor.record(token)
    return tokens


def sample_rows(logits: Tensor, draws: Sequence[Draw], at_a_time: int | None = None) -> Tensor:
    """Pick a token for each row of `[rows, vocabulary]`. A row without a draw gets its likeliest token.

    On a GPU, a cumulative sum's rounding depends on the number of rows, so rows go exactly `at_a_time`.
    """
    tokens = logits.argmax(-1)
    vocabulary = logits.shape[1]
    choices = [
        (
            row,
            min(params.top_k or vocabulary, vocabulary) - 1,
            params.temperature,
            params.top_p,
            np.random.default_rng([params.seed, number]).random(),
        )
        for row, (params, number) in enumerate(draws)
        if params.temperature
    ]
    if not choices:
        return tokens
    at_a_time = at_a_time or len(choices)
    choices += choices[-1:] * (-len(choices) % at_a_time)  # a repeat picks the same token again
    for table in upload(torch.tensor(choices, dtype=torch.float64), logits.device).split(at_a_time):
        indices, (temperature, top_p, uniform) = table[:, :2].long(), table[:, 2:].split(1, 1)
        rows, last = indices[:, 0], indices[:, 1:]

        ordered, candidates = logits[rows].sort(descending=True, stable=True)
        cumulative = ((ordered.double() - ordered[:, :1]) / temperature).exp().cumsum(1)
        # As in vLLM and transformers, top_p is a share of what top_k leaves.
        last_kept = torch.searchsorted(cumulative, top_p * cumulative.gather(1, last)).clamp(max=last)
        chosen = torch.searchsorted(cumulative, uniform * cumulative.gather(1, last_kept)).clamp(max=last)
        tokens.index_copy_(0, rows, candidates.gather(1, chosen).flatten())
    return tokens
