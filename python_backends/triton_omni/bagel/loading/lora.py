"""Loads the LoRA adapters that requests can choose."""

from collections.abc import Iterator

import torch
from torch import Tensor

from triton_omni.bagel.files.adapter_files import StoredAdapter
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.uploads import UploadedAdapter
from triton_omni.bagel.linear.low_rank import Adapter, LowRank, UpFactor
from triton_omni.bagel.linear.quantised import rotated_weight
from triton_omni.bagel.loading.tensor_names import sources
from triton_omni.bagel.model.models import ImageModel
from triton_omni.bagel.spec.config import BagelConfig, Shapes
from triton_omni.device.copies import upload_aside
from triton_omni.settings import Settings


def attach_adapters(model: ImageModel, checkpoint: Checkpoint, settings: Settings) -> None:
    """Load the checkpoint's switchable adapters onto the model's device."""
    for adapter in checkpoint.adapters.values():
        model.image_expert.adapters[adapter.digest] = load_adapter(adapter, model, settings)


def load_adapter(source: StoredAdapter | UploadedAdapter, model: ImageModel, settings: Settings) -> Adapter:
    """The copies to the device wait for no running step."""
    return Adapter(
        {
            place: _load(source, weights, model.markers, rotate=settings.quantize is not None)
            for place, weights in _projections(model.config)
            if weights.keys() & source.factors.keys()
        }
    )


def _projections(config: BagelConfig) -> Iterator[tuple[tuple[int, str], Shapes]]:
    """Yield each projection's layer and name, and the stored tensors that it stacks."""
    for name, weights in sources(ImageModel, config).items():
        match name.split("."):
            case ["image_expert", "layers", index, projection, "weight"]:
                yield (int(index), projection), weights


def _load(
    adapter: StoredAdapter | UploadedAdapter, weights: Shapes, like: Tensor, *, rotate: bool
) -> LowRank:
    def placed(tensor: Tensor) -> Tensor:
        return upload_aside(tensor.to(like.dtype, copy=True), like.device)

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
            ups.append(UpFactor(placed(b), ranks[factors.a], outputs, factors.scale))
        start += rows
    stacked = torch.cat(downs)
    return LowRank(placed(rotated_weight(stacked) if rotate else stacked), ups)
