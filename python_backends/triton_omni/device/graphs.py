"""Work that is captured once as a CUDA graph, and then replayed."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from triton_omni.api.errors import SetupError

_one_capture = threading.Lock()  # torch allows one at a time in a process

# Captured work must read only tensors at fixed addresses, and copy nothing to the host. The capturing thread
# must have run it once before, as libraries initialise on first use, which a capture forbids.
Computation = Callable[[], Tensor]
Capture = Callable[[Computation], Computation]


class NotCaptured(SetupError):
    """A capture failed, but was ended cleanly. After any other failed capture the process is unusable."""


def eagerly(work: Computation) -> Computation:
    return work


class CudaCapture:
    """Captures graphs into one memory pool. That is safe because they replay one at a time, on one stream."""

    def __init__(self, stream: "torch.cuda.Stream | None" = None) -> None:
        """Capture on `stream`, or else on the caller's stream, which must not be the default stream."""
        self._stream, self._memory = stream, torch.cuda.graph_pool_handle()
        self._graphs: list[tuple[weakref.ref[Computation], torch.cuda.CUDAGraph]] = []

    def __call__(self, work: Computation) -> Computation:
        with _one_capture, _without_collections(), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            result = self._capture(graph, work)

            def replay() -> Tensor:
                graph.replay()
                return result.clone()  # the next replay of any graph may overwrite it

            # Unused graphs are dropped only here. torch cannot destroy a graph while it captures another, and
            # cannot reuse a pool that has lost its last graph.
            self._graphs = [*(each for each in self._graphs if each[0]()), (weakref.ref(replay), graph)]
        return replay

    def _capture(self, graph: "torch.cuda.CUDAGraph", work: Computation) -> Tensor:
        ended = False
        try:
            # `torch.cuda.graph` would synchronise the whole device. In the default error mode, an allocation
            # by a copy thread or by the other stage would fail during the capture.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                return work()
            finally:
                graph.capture_end()
                ended = True
        except RuntimeError as error:
            # The last thing that `capture_end` does is to allocate the graph's memory. After any earlier
            # failure, torch's allocator and random generators stay in capture mode.
            kind = NotCaptured if ended or "out of memory" in str(error) else SetupError
            cause = str(error.__context__ or error).partition("\n")[0]
            advice = "start a new process with --no-cuda-graphs"
            raise kind(f"a CUDA graph could not be captured ({cause}); {advice}") from error


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause garbage collection, which could destroy a closed `Pipeline`'s graphs and so break a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
