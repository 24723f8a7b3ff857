"""Loads the LoRA adapters that requests can choose."""

from collections.abc import Iterator

import torch
from torch import Tensor

from triton_omni.bagel.files.adapter_files import StoredAdapter
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.linear.low_rank import LowRank, UpFactor
from triton_omni.bagel.linear.quantised import rotated_weight
from triton_omni.bagel.loading.tensor_names import sources
from triton_omni.bagel.model.models import ImageModel
from triton_omni.bagel.spec.config import Shapes
from triton_omni.settings import Settings


def attach_adapters(model: ImageModel, checkpoint: Checkpoint, settings: Settings) -> None:
    """Load the checkpoint's switchable adapters onto the model's device."""
    for adapter in checkpoint.adapters.values():
        model.image_expert.adapters[adapter.digest] = {
            place: _load(adapter, weights, model.markers, rotate=settings.quantize is not None)
            for place, weights in _projections(checkpoint)
            if weights.keys() & adapter.factors.keys()
        }


def _projections(checkpoint: Checkpoint) -> Iterator[tuple[tuple[int, str], Shapes]]:
    """Yield each projection's layer and name, and the stored tensors that it stacks."""
    for name, weights in sources(ImageModel, checkpoint.config).items():
        match name.split("."):
            case ["image_expert", "layers", index, projection, "weight"]:
                yield (int(index), projection), weights


def _load(adapter: StoredAdapter, weights: Shapes, like: Tensor, *, rotate: bool) -> LowRank:
    downs: list[Tensor] = []
    ranks: dict[str, slice] = {}  # by the name of an A, which the parts of a fused projection share
    ups, start = [], 0
    for weight, (rows, *_) in weights.items():
        if factors := adapter.factors.get(weight):
            a, b = adapter.read(factors)
            if factors.a not in ranks:
                before = sum(map(len, downs))
                ranks[factors.a] = slice(before, before + len(a))
                downs.append(a)
            outputs = slice(start, start + rows)
            ups.append(UpFactor(b.to(like, copy=True), ranks[factors.a], outputs, factors.scale))
        start += rows
    stacked = torch.cat(downs)
    return LowRank((rotated_weight(stacked) if rotate else stacked).to(like), ups)
