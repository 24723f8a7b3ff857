"""From logits to a token, with no state but the request's seed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triton_omni.jobs import Decoding
from triton_omni.kv.copies import upload


def sample(logits: Tensor, decoding: Decoding, draw: int) -> Tensor:
    """Pick a token from `[vocabulary]` logits, using random number `draw` of the request's seed."""
    return sample_rows(logits[None], [(decoding, draw)])[0]


def sample_rows(logits: Tensor, draws: Sequence[tuple[Decoding, int]]) -> Tensor:
    """`sample` for each row of `[rows, vocabulary]`, in as many operations as one row takes."""
    tokens = logits.argmax(-1)
    choices = [
        (row, decoding.temperature, decoding.top_p, np.random.default_rng([decoding.seed, draw]).random())
        for row, (decoding, draw) in enumerate(draws)
        if decoding.temperature
    ]
    if not choices:
        return tokens
    table = upload(torch.tensor(choices, dtype=torch.float64), logits.device)
    rows, (temperature, top_p, uniform) = table[:, 0].long(), table[:, 1:].split(1, 1)

    ordered, candidates = logits[rows].sort(descending=True, stable=True)
    cumulative = ((ordered.double() - ordered[:, :1]) / temperature).exp().cumsum(1)
    last = logits.shape[1] - 1
    last_kept = torch.searchsorted(cumulative, top_p * cumulative[:, -1:]).clamp(max=last)
    chosen = torch.searchsorted(cumulative, uniform * cumulative.gather(1, last_kept)).clamp(max=last)
    return tokens.index_copy_(0, rows, candidates.gather(1, chosen).flatten())
