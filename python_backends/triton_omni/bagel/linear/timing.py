"""Times a CPU's kernels against each other, on a projection of BAGEL-7B's width."""

from collections.abc import Sequence
from time import perf_counter
from typing import Literal

import torch
from torch import Tensor, nn

from triton_omni.bagel.linear import Linear
from triton_omni.bagel.linear.packed import PackedLinear

Workload = Literal["text", "image"]

# A weight has one layout, so one kernel serves all its products. Text's decode one chat or many, and prefill.
ROWS: dict[Workload, tuple[int, ...]] = {"text": (4, 16, 256), "image": (1024,)}
_INPUTS, _OUTPUTS = 3584, 4096
_ROUNDS, _MOST_LOST = 9, 2
_LEAD = 1.05


@torch.no_grad()
def fastest(
    kinds: Sequence[type[PackedLinear]], dtype: torch.dtype, workload: Workload
) -> type[PackedLinear]:
    """A later kernel replaces an earlier one only if it is clearly faster at each number of rows."""
    generator = torch.Generator().manual_seed(0)
    weight, *inputs = (
        torch.empty(rows, _INPUTS, dtype=dtype).uniform_(-1, 1, generator=generator)
        for rows in (_OUTPUTS, *ROWS[workload])
    )
    best = _holding(weight, kinds[0])
    for kind in kinds[1:]:
        other = _holding(weight, kind)
        if all(_is_faster(other, best, x) for x in inputs):
            best = other
    return type(best)


def _holding(weight: Tensor, kind: type[PackedLinear]) -> PackedLinear:
    linear = Linear(_INPUTS, _OUTPUTS, bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    kind.take_over(linear)
    assert isinstance(linear, kind)
    return linear


def _is_faster(linear: Linear, than: Linear, x: Tensor) -> bool:
    """By rounds and not by best times, which on a busy machine go to whichever call was not interrupted."""
    for each in linear, than:
        _seconds(each, x)  # builds the kernel for this shape
    lost = 0
    for _ in range(_ROUNDS):
        lost += _LEAD * _seconds(linear, x) > _seconds(than, x)
        if lost > _MOST_LOST:
            return False
    return True


def _seconds(linear: Linear, x: Tensor) -> float:
    chunks = x.chunk(-(-len(x) // (linear.most_rows(x.device) or len(x))))  # as a layer would cut them
    start = perf_counter()
    for rows in chunks:
        linear.product(rows)
    return perf_counter() - start
