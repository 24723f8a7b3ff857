"""Replays a function as a CUDA graph, one for each shape of its input."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_log = logging.getLogger(__name__)
_one_capture = threading.Lock()  # torch allows one at a time in a process

Replay = Callable[[], object]
Capture = Callable[[Callable[[], Tensor]], tuple[Replay, Tensor]]  # the tensor is what each replay fills


@dataclass(frozen=True)
class _Graph:
    argument: Tensor
    replay: Replay
    result: Tensor


class Graphs:
    """`function` must read nothing back from the device, and do no harm when it is run twice."""

    def __init__(self, function: Callable[[Tensor], Tensor], capture: Capture) -> None:
        self._function = function
        self._capture: Capture | None = capture
        self._graphs: dict[torch.Size, _Graph] = {}

    def __call__(self, argument: Tensor) -> Tensor:
        graph = self._graphs.get(argument.shape) or self._record(argument)
        if graph is None:
            return self._function(argument)
        graph.argument.copy_(argument)
        graph.replay()
        return graph.result.clone()  # graphs share their memory, so the next replay may overwrite it

    def _record(self, argument: Tensor) -> _Graph | None:
        if self._capture is None:
            return None
        fixed = argument.clone()
        try:
            self._graphs[fixed.shape] = _Graph(fixed, *self._capture(lambda: self._function(fixed)))
        except torch.OutOfMemoryError:
            return None  # it may pass, so the next step tries again
        except RuntimeError as error:
            _log.warning("decoding goes on without CUDA graphs, as a capture failed: %s", error)
            self._capture = None
            self._graphs.clear()
        return self._graphs.get(fixed.shape)


class CudaCapture:
    """Its graphs share one memory pool, which is safe as they replay one after another."""

    def __init__(self, device: torch.device) -> None:
        # torch deals streams out in rotation, by priority. This one must never be that of the KV copies.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Tensor]) -> tuple[Replay, Tensor]:
        graph, steps = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(steps)
        # Not `torch.cuda.graph`, which stalls the whole device and stays on its stream after a failure.
        with _one_capture, torch.cuda.stream(self._stream):
            try:
                work()  # libraries set themselves up on first use, which a capture forbids
            finally:
                steps.wait_stream(self._stream)
            # In the default mode, an allocation by a copy thread or the DiT stage would fail meanwhile.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        return graph.replay, result
