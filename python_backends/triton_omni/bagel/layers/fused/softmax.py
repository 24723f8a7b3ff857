"""Attention a tile of keys at a time, with an online softmax."""

import triton
import triton.language as tl

from triton_omni.bagel.layers.fused.interpreter import dot, narrow

LEAST_SIDE = 16  # of a `tl.dot`


@triton.jit
def attend_tile(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    seen: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    summed: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """Update each query's largest score, and its weights' total and values' sum relative to that."""
    scores = tl.where(seen[None, :], dot(queries, keys.T) * SIZE**-0.5, -float("inf"))
    new_best = tl.maximum(best, tl.max(scores, 1))
    weights, fading = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
    summed = summed * fading[:, None] + dot(narrow(weights, values.dtype), values)
    return new_best, total * fading + tl.sum(weights, 1), summed
