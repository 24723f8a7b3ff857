"""Adds a LoRA adapter's term to a projection's product, without changing the projection's weight."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from triton_omni.bagel.linear import Linear, Rows, scaled
from triton_omni.bagel.linear.quantised import quantise


class UpFactor(NamedTuple):
    """LoRA's B matrix for one weight of the checkpoint. A merged projection, such as QKV, has several."""

    b: Tensor
    ranks: slice  # the rows of `LowRank.a` that belong to it
    outputs: slice  # the projection's outputs that it adds to
    scale: float


@dataclass(frozen=True)
class LowRank:
    a: Tensor  # the stacked A matrices, which are rotated like the weight if that is in 8 bits
    ups: Sequence[UpFactor]

    def product(self, projection: Linear, rows: Rows, scale: float) -> Tensor:
        if isinstance(rows, Tensor) and projection.input_format:
            rows = quantise(rows, projection.input_format)
        if isinstance(rows, Tensor):
            inner = functional.linear(rows, self.a)
        else:  # a fused kernel returns the rows only in their quantised form
            inner = functional.linear(rows.values.to(self.a.dtype), self.a).mul_(rows.scales[:, None])
        y = scaled(projection.product(rows))
        for up in self.ups:
            y[:, up.outputs].addmm_(inner[:, up.ranks], up.b.T, alpha=scale * up.scale)
        return y


@dataclass(frozen=True, eq=False)
class Adapter:
    updates: Mapping[tuple[int, str], LowRank]  # by layer and projection

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def tensors(self) -> Iterator[Tensor]:
        for update in self.updates.values():
            yield from (update.a, *(up.b for up in update.ups))

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Adapter":
        return Adapter(
            {
                place: LowRank(convert(update.a), [up._replace(b=convert(up.b)) for up in update.ups])
                for place, update in self.updates.items()
            }
        )


class ScaledAdapter(NamedTuple):
    adapter: Adapter
    scale: float = 1.0
