"""A LoRA adapter's share of a projection's product. The projection's own weight is never touched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from triton_omni.bagel.linear import Linear, Rows, scaled
from triton_omni.bagel.linear.quantised import quantise


class UpFactor(NamedTuple):
    """The B of one stored weight, of which a merged projection has several."""

    b: Tensor
    ranks: slice  # its inputs, among the rows of `LowRank.a`
    outputs: slice  # among the projection's
    scale: float


@dataclass(frozen=True)
class LowRank:
    a: Tensor  # all the A's, stacked; rotated as the weight is, if that is in 8 bits
    ups: Sequence[UpFactor]

    def product(self, projection: Linear, rows: Rows, scale: float) -> Tensor:
        if isinstance(rows, Tensor) and projection.input_format:
            rows = quantise(rows, projection.input_format)
        if isinstance(rows, Tensor):
            inner = functional.linear(rows, self.a)
        else:  # a fused kernel leaves no other form of the rows
            inner = functional.linear(rows.values.to(self.a.dtype), self.a).mul_(rows.scales[:, None])
        y = scaled(projection.product(rows))
        for up in self.ups:
            y[:, up.outputs].addmm_(inner[:, up.ranks], up.b.T, alpha=scale * up.scale)
        return y


Adapter = Mapping[tuple[int, str], LowRank]  # by layer and projection
