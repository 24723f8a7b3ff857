"""From logits to a token, with no state but the request's seed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triton_omni.kv.copies import upload
from triton_omni.runtime.jobs import SamplingParams


def sample(logits: Tensor, decoding: SamplingParams, draw: int) -> Tensor:
    """Pick a token from `[vocabulary]` logits, using random number `draw` of the request's seed."""
    return sample_rows(logits[None], [(decoding, draw)])[0]


def sample_rows(logits: Tensor, draws: Sequence[tuple[SamplingParams, int]]) -> Tensor:
    """`sample` for each row of `[rows, vocabulary]`, in as many operations as one row takes."""
    tokens = logits.argmax(-1)
    vocabulary = logits.shape[1]
    choices = [
        (
            row,
            min(decoding.top_k or vocabulary, vocabulary) - 1,
            decoding.temperature,
            decoding.top_p,
            np.random.default_rng([decoding.seed, draw]).random(),
        )
        for row, (decoding, draw) in enumerate(draws)
        if decoding.temperature
    ]
    if not choices:
        return tokens
    table = upload(torch.tensor(choices, dtype=torch.float64), logits.device)
    indices, (temperature, top_p, uniform) = table[:, :2].long(), table[:, 2:].split(1, 1)
    rows, last = indices[:, 0], indices[:, 1:]

    ordered, candidates = logits[rows].sort(descending=True, stable=True)
    cumulative = ((ordered.double() - ordered[:, :1]) / temperature).exp().cumsum(1)
    # As in vLLM and transformers, top_p is a share of what top_k leaves.
    last_kept = torch.searchsorted(cumulative, top_p * cumulative.gather(1, last)).clamp(max=last)
    chosen = torch.searchsorted(cumulative, uniform * cumulative.gather(1, last_kept)).clamp(max=last)
    return tokens.index_copy_(0, rows, candidates.gather(1, chosen).flatten())
