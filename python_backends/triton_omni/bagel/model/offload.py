"""Keeps the image expert's projections and the ViT in host memory until they are used.

The expert's weights are copied to the device one layer ahead, into one slot for even layers and one for odd.
A projection's weight is always its slot's tensor, so the same kernels read the same bytes in the same layout
as without offloading. Norms, biases, scales and adapters are small, and stay on the device.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from triton_omni.api.errors import SetupError
from triton_omni.bagel.linear import Linear
from triton_omni.bagel.linear.packed import PackedLinear
from triton_omni.bagel.model.transformer import Expert, Layer
from triton_omni.bagel.spec.config import TransformerConfig
from triton_omni.device.streams import stream_for

_SLOTS = 2
_ALIGNMENT = 256

Copies = list[tuple[Tensor, Tensor]]  # pairs of a slot's tensor and its source on the host


class _Slot:
    """Device memory for one layer. Its methods make streams wait, and never block the host."""

    def __init__(self, stream: "torch.cuda.Stream | None") -> None:
        self._stream = stream  # a CPU has no stream, and copies at once
        self._tensors: dict[object, Tensor] = {}
        self._holds: Copies | None = None
        self._arrival: torch.cuda.Event | None = None

    def tensor_like(self, name: str, weight: Tensor) -> Tensor:
        key = name, weight.layout, weight.dtype  # on a CPU, layers may differ in their kernels
        if key not in self._tensors:
            self._tensors[key] = weight.clone()
            self._record_stream(self._tensors[key])
        return self._tensors[key]

    def _record_stream(self, tensor: Tensor) -> None:
        if self._stream is not None:  # a running copy could otherwise write to it after it is freed
            tensor.record_stream(self._stream)

    def free(self) -> None:
        """Free the slot's memory. Its tensors keep their shapes, and the next `fill` allocates them again."""
        self._holds = None
        for tensor in self._tensors.values():
            if not tensor.is_mkldnn:
                tensor.untyped_storage().resize_(0)

    def fill(self, copies: Copies) -> None:
        """Queue a layer's copies behind all work queued so far, as that work may still read the slot."""
        if self._holds is copies:
            return
        self._holds = None
        for target, _ in copies:
            if not target.is_mkldnn and not target.untyped_storage().nbytes():
                target.untyped_storage().resize_(target.nbytes)
                self._record_stream(target)
        if self._stream is None:
            _copy(copies)
        else:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
            with torch.cuda.stream(self._stream):
                _copy(copies)
            self._arrival = self._stream.record_event()
        self._holds = copies

    def wait(self) -> None:
        """Make the current stream wait for the last `fill`."""
        if self._stream is not None and self._arrival is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._arrival)


class OffloadedExpert(Expert):
    """An expert whose projections live in host memory. Only one thread at a time may use it."""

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
        """Return a layer, valid for work that is queued before the next call. Prefetch the next layer."""
        following = (index + 1) % len(self._copies)  # the last layer prefetches the first
        slot, other = self._slots[index % _SLOTS], self._slots[following % _SLOTS]
        slot.fill(self._copies[index])  # this does nothing if the previous call prefetched it
        slot.wait()
        if other is not slot:
            other.fill(self._copies[following])
        return super().layer(index)

    def make_room(self) -> None:
        for slot in self._slots:
            slot.free()


def offload_between_calls(module: nn.Module) -> None:
    """Keep a module's weights on the device only during its calls, in memory that denoising has freed."""
    places = [
        (owner, *named) for owner in module.modules() for named in owner.named_parameters(recurse=False)
    ]
    on_host = _on_host([weight.detach() for *_, weight in places])
    stubs = [(owner, name, nn.Parameter(weight.new_empty(0), False)) for owner, name, weight in places]

    def arrive(*_: object) -> None:
        for (owner, name, stub), weight in zip(stubs, on_host, strict=True):
            setattr(owner, name, nn.Parameter(weight.to(stub.device, non_blocking=True), False))

    def leave(*_: object) -> None:
        for owner, name, stub in stubs:
            setattr(owner, name, stub)

    leave()
    module.register_forward_pre_hook(arrive)
    module.register_forward_hook(leave, always_call=True)


def _copy_stream(device: torch.device) -> "torch.cuda.Stream | None":
    return stream_for("offloading", device) if device.type == "cuda" else None


def _copy(copies: Copies) -> None:
    for target, source in copies:
        target.copy_(source, non_blocking=True)


def _row_major(weight: Tensor) -> Tensor:
    """Undo the transposed view of an 8-bit weight, as a contiguous copy is one transfer and no kernel."""
    return weight if weight.is_mkldnn or weight.is_contiguous() else weight.T


def _on_host(weights: Sequence[Tensor]) -> list[Tensor]:
    """Copy all but oneDNN's weights into one host buffer, as torch rounds each pinned buffer up to 2^n."""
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
