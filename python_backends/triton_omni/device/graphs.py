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

# Work reads only tensors that stay where they are, and reads nothing back. The thread that captures it must
# have run it before, as libraries set themselves up on first use, which a capture forbids.
Work = Callable[[], Tensor]
Capture = Callable[[Work], Work]


class NotCaptured(SetupError):
    """A capture failed but ended in good order. After any other failed one, the process cannot go on."""


def eagerly(work: Work) -> Work:
    return work


class CudaCapture:
    """Its graphs share one memory pool, which is safe as they replay one after another, on one stream."""

    def __init__(self, stream: "torch.cuda.Stream | None" = None) -> None:
        """It captures on `stream`, or else on the caller's. A device's default stream cannot be captured."""
        self._stream, self._memory = stream, torch.cuda.graph_pool_handle()
        self._graphs: list[tuple[weakref.ref[Work], torch.cuda.CUDAGraph]] = []

    def __call__(self, work: Work) -> Work:
        with _one_capture, _without_collections(), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            result = self._capture(graph, work)

            def replay() -> Tensor:
                graph.replay()
                return result.clone()  # the next replay of any graph may overwrite it

            # Unused graphs are kept until here. torch cannot destroy one while it captures another, nor use
            # a pool again that has lost its last graph.
            self._graphs = [*(each for each in self._graphs if each[0]()), (weakref.ref(replay), graph)]
        return replay

    def _capture(self, graph: "torch.cuda.CUDAGraph", work: Work) -> Tensor:
        ended = False
        try:
            # Not `torch.cuda.graph`, which stalls the whole device. In the default mode, an allocation by a
            # copy thread or the other stage would fail meanwhile.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                return work()
            finally:
                graph.capture_end()
                ended = True
        except RuntimeError as error:
            # `capture_end` takes the graph's own memory last. If it fails earlier, torch's allocator and
            # random generators are left as if still capturing.
            kind = NotCaptured if ended or "out of memory" in str(error) else SetupError
            cause = str(error.__context__ or error).partition("\n")[0]
            advice = "start a new process with --no-cuda-graphs"
            raise kind(f"a CUDA graph could not be captured ({cause}); {advice}") from error


@contextmanager
def _without_collections() -> Iterator[None]:
    """A collection could destroy the graphs of a closed `Pipeline`, and so end the capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
