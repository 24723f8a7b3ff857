"""Copies between the host and a device that stall neither. On a CPU nothing is copied or waited for."""

import time
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from triton_omni.device.streams import stream_for
from triton_omni.runtime.threads import report_crash

_CHUNK_BYTES = 1 << 24


class DeviceEvent:
    """The point that the calling thread's work on `device` has been queued up to."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        """Return once the device has come this far. Later work and other streams are not waited for."""
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        self.wait()
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        return float(earlier._event.elapsed_time(self._event)) / 1000


def report_if_broken(device: torch.device) -> None:
    """Some CUDA errors last as long as the process. As a crash, one gets the stage restarted."""
    try:
        DeviceEvent(device).wait()
    except RuntimeError as error:
        report_crash(error)


class Download:
    """A tensor on its way to the host, behind the work that the calling thread has queued."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = _pinned_like(tensor).copy_(tensor, non_blocking=True) if tensor.is_cuda else tensor
        self._arrival = DeviceEvent(tensor.device)

    def wait(self) -> Tensor:
        self._arrival.wait()
        return self._host


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy. `to` alone would wait for all the work before it."""
    return _staged(tensor, device).to(device, non_blocking=True)


def in_chunks(kv: Tensor) -> tuple[Tensor, ...]:
    """Runs of layers: few, as each copy has its cost, and small, as pinned buffers are kept for reuse."""
    return kv.chunk(kv.nbytes // _CHUNK_BYTES + 1)


def upload_aside(kv: Tensor, device: torch.device) -> Tensor:
    """Copy into memory of its own while the device computes, and return once that has ended."""
    if device.type == "cpu":
        return kv
    with side_stream(device):
        copy = torch.empty(kv.shape, dtype=kv.dtype, device=device)
        for target, chunk in zip(in_chunks(copy), in_chunks(kv), strict=True):
            target.copy_(_staged(chunk, device), non_blocking=True)
        DeviceEvent(device).wait()
    if copy.is_cuda:  # or the next copy could take this memory before the steps have read it
        copy.record_stream(torch.cuda.current_stream(device))
    return copy


def side_stream(device: torch.device) -> AbstractContextManager[object]:
    """Work in this block does not queue behind the steps, so it may read only what finished steps wrote."""
    return torch.cuda.stream(stream_for("copies", device)) if device.type == "cuda" else nullcontext()


def _staged(tensor: Tensor, device: torch.device) -> Tensor:
    # torch keeps a pinned buffer from reuse until the copies that were queued from it have ended.
    return _pinned_like(tensor).copy_(tensor) if device.type == "cuda" else tensor


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
