"""Work that is captured once as a CUDA graph, and then replayed."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from triton_omni.api.errors import SetupError

_one_capture = threading.Lock()  # torch allows one at a time in a process

# Work reads only tensors that stay where they are, reads nothing back, and does no harm when it is run twice.
Work = Callable[[], Tensor]
Capture = Callable[[Work], Work]


def eagerly(work: Work) -> Work:
    return work


class CudaCapture:
    """Its graphs share one memory pool, which is safe as they replay one after another.

    It captures on the calling thread's stream, which must not be the device's default one.
    """

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        work()  # libraries set themselves up on first use, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        try:
            with _one_capture:  # not `torch.cuda.graph`, which stalls the whole device
                # In the default mode, an allocation by a copy thread or the DiT stage would fail meanwhile.
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    result = work()
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            # torch's allocator and random generators are left as if still capturing, so there is no going on.
            cause = str(error.__context__ or error).partition("\n")[0]
            advice = "start a new process with --no-cuda-graphs"
            raise SetupError(f"a CUDA graph could not be captured ({cause}); {advice}") from error

        def replay() -> Tensor:
            graph.replay()
            return result.clone()  # the next replay of any graph may overwrite it

        return replay
