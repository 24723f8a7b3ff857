"""Asynchronous copies between the host and a device. On a CPU they copy nothing and never wait."""

import time
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from triton_omni.device.streams import stream_for
from triton_omni.runtime.threads import report_crash

_CHUNK_BYTES = 1 << 24


class DeviceEvent:
    """Marks the end of the work that the calling thread has queued on `device` so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        """Wait until the device reaches this event. Later work and other streams are not waited for."""
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        self.wait()
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        return float(earlier._event.elapsed_time(self._event)) / 1000


def report_if_broken(device: torch.device) -> None:
    """Report a crash if the device has a sticky CUDA error, which only a restart of the stage clears."""
    try:
        DeviceEvent(device).wait()
    except RuntimeError as error:
        report_crash(error)


class Download:
    """A copy to the host, which is queued behind the calling thread's earlier work."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = _pinned_like(tensor).copy_(tensor, non_blocking=True) if tensor.is_cuda else tensor
        self._arrival = DeviceEvent(tensor.device)

    def wait(self) -> Tensor:
        self._arrival.wait()
        return self._host


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy to the device. A plain `to` would block until all earlier work has finished."""
    return _staged(tensor, device).to(device, non_blocking=True)


def in_chunks(kv: Tensor) -> tuple[Tensor, ...]:
    """Split KV by layers. Each copy has a fixed cost, but torch keeps pinned buffers, so they stay small."""
    return kv.chunk(kv.nbytes // _CHUNK_BYTES + 1)


def upload_aside(kv: Tensor, device: torch.device) -> Tensor:
    """Copy KV to new device memory on the copy stream, and return once the copy has finished."""
    if device.type == "cpu":
        return kv
    with side_stream(device):
        copy = torch.empty(kv.shape, dtype=kv.dtype, device=device)
        for target, chunk in zip(in_chunks(copy), in_chunks(kv), strict=True):
            target.copy_(_staged(chunk, device), non_blocking=True)
        DeviceEvent(device).wait()
    if copy.is_cuda:  # the next copy could otherwise reuse this memory before the steps have read it
        copy.record_stream(torch.cuda.current_stream(device))
    return copy


def side_stream(device: torch.device) -> AbstractContextManager[object]:
    """Use the copy stream. It does not wait for running steps, so it may read only finished steps' data."""
    return torch.cuda.stream(stream_for("copies", device)) if device.type == "cuda" else nullcontext()


def _staged(tensor: Tensor, device: torch.device) -> Tensor:
    # torch keeps a pinned buffer from reuse until the copies that were queued from it have ended.
    return _pinned_like(tensor).copy_(tensor) if device.type == "cuda" else tensor


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
