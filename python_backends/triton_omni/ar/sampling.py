"""From logits to a token, with no state but the request's seed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triton_omni.jobs import Decoding


def sample(logits: Tensor, decoding: Decoding, draw: int) -> Tensor:
    """Pick a token from `[vocabulary]` logits, using random number `draw` of the request's seed."""
    if decoding.temperature == 0:
        return logits.argmax()
    ordered, tokens = logits.double().sort(descending=True, stable=True)
    cumulative = ((ordered - ordered[0]) / decoding.temperature).exp().cumsum(0)
    last = len(tokens) - 1
    last_kept = torch.searchsorted(cumulative, decoding.top_p * cumulative[-1:]).clamp(max=last)
    uniform = float(np.random.default_rng([decoding.seed, draw]).random())
    chosen = torch.searchsorted(cumulative, uniform * cumulative[last_kept]).clamp(max=last)
    return tokens[chosen][0]


def sample_rows(logits: Tensor, draws: Sequence[tuple[Decoding, int]]) -> Tensor:
    """`sample` for each row of `[rows, vocabulary]`, in one operation for all the greedy ones."""
    tokens = logits.argmax(-1)
    for row, (decoding, draw) in enumerate(draws):
        if decoding.temperature:
            tokens[row] = sample(logits[row], decoding, draw)
    return tokens
