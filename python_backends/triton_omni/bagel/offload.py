"""An expert whose projections stay in host memory, and reach the device one layer ahead of their use.

The device has two slots, one for the even layers and one for the odd. A projection's weight *is* its slot's
tensor, for good, so the same kernels read the same bytes in the same layout as without offloading. Norms,
biases, scales and adapters are small, and stay on the device.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from triton_omni.api.errors import SetupError
from triton_omni.bagel.config import TransformerConfig
from triton_omni.bagel.layers.linear import Linear
from triton_omni.bagel.layers.packed import PackedLinear
from triton_omni.bagel.layers.streams import stream_for
from triton_omni.bagel.transformer import Expert, Layer

_SLOTS = 2
_ALIGNMENT = 256

Copies = list[tuple[Tensor, Tensor]]  # each a slot's tensor, and what the host has for it


class _Slot:
    """Room for one layer. Only the device ever waits here, never the host."""

    def __init__(self, stream: "torch.cuda.Stream | None") -> None:
        self._stream = stream  # for the copies; a CPU has none, and copies at once
        self._tensors: dict[object, Tensor] = {}
        self._holds: Copies | None = None
        self._arrival: torch.cuda.Event | None = None

    def tensor_like(self, name: str, weight: Tensor) -> Tensor:
        key = name, weight.layout, weight.dtype  # on a CPU, layers may differ in their kernels
        if key not in self._tensors:
            self._tensors[key] = weight.clone()
            if self._stream is not None:  # or a copy that is under way could write to it once it is freed
                self._tensors[key].record_stream(self._stream)
        return self._tensors[key]

    def fill(self, copies: Copies) -> None:
        """The copy begins once the work that is queued so far has ended, as that may still read the slot."""
        if self._holds is copies:
            return
        self._holds = None
        if self._stream is None:
            _copy(copies)
        else:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
            with torch.cuda.stream(self._stream):
                _copy(copies)
            self._arrival = self._stream.record_event()
        self._holds = copies

    def wait(self) -> None:
        """Work that is queued from now on sees the last `fill`."""
        if self._stream is not None and self._arrival is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._arrival)


class OffloadedExpert(Expert):
    """For one thread at a time."""

    def __init__(self, config: TransformerConfig, device: torch.device) -> None:
        super().__init__(config)
        stream = _copy_stream(device)
        self._slots = [_Slot(stream) for _ in range(_SLOTS)]
        self._copies: list[Copies] = []

    def offload(self, layer: Layer) -> None:
        """Move the projections of the next layer, which is loaded and tuned, to the host."""
        slot = self._slots[len(self._copies) % _SLOTS]
        weights, targets = [], []
        for name, linear in layer.named_children():
            if not isinstance(linear, Linear):
                continue
            attribute = "_packed" if isinstance(linear, PackedLinear) else "weight"
            # FBGEMM's formats cannot be copied. Only a CPU has them, so they are in host memory as it is.
            if isinstance(weight := getattr(linear, attribute), Tensor):
                target = slot.tensor_like(name, weight.detach())
                setattr(linear, attribute, nn.Parameter(target, False) if attribute == "weight" else target)
                weights.append(_row_major(weight.detach()))
                targets.append(_row_major(target))
        self._copies.append(list(zip(targets, _on_host(weights), strict=True)))

    def layer(self, index: int) -> Layer:
        """Its weights are in place for the work that is queued before the next call."""
        following = (index + 1) % len(self._copies)  # after the last comes the next pass's first
        slot, other = self._slots[index % _SLOTS], self._slots[following % _SLOTS]
        slot.fill(self._copies[index])  # does nothing if the last call has foreseen this one
        slot.wait()
        if other is not slot:
            other.fill(self._copies[following])
        return super().layer(index)


def _copy_stream(device: torch.device) -> "torch.cuda.Stream | None":
    return stream_for("offloading", device) if device.type == "cuda" else None


def _copy(copies: Copies) -> None:
    for target, source in copies:
        target.copy_(source, non_blocking=True)


def _row_major(weight: Tensor) -> Tensor:
    """8-bit weights are transposed views. A copy between contiguous tensors is one transfer and no kernel."""
    return weight if weight.is_mkldnn or weight.is_contiguous() else weight.T


def _on_host(weights: Sequence[Tensor]) -> list[Tensor]:
    """In one buffer, as torch rounds each pinned one up to a power of two. oneDNN's stay as they are."""
    sizes = [0 if each.is_mkldnn else each.nbytes + -each.nbytes % _ALIGNMENT for each in weights]
    *starts, total = accumulate(sizes, initial=0)
    try:
        pinned = any(each.is_cuda for each in weights)
        buffer = torch.empty(total, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise SetupError(f"offload is on, but the host has no memory to pin for it ({reason})") from None
    return [
        each
        if each.is_mkldnn
        else buffer[at : at + each.nbytes].view(each.dtype).view(each.shape).copy_(each)
        for each, at in zip(weights, starts, strict=True)
    ]
