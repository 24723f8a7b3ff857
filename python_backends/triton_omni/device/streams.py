"""The CUDA streams of the stages and of their side work. Nothing here blocks the host."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch


@cache
def stream_for(purpose: str, device: torch.device) -> "torch.cuda.Stream":
    """One for good, as torch deals out 32 in rotation, and two purposes must not end up with the same."""
    return torch.cuda.Stream(device)


class SecondStream:
    """For small work that can hide behind the caller's. Without a `stream`, all stays on the caller's."""

    def __init__(self, stream: "torch.cuda.Stream | None" = None) -> None:
        self._stream = stream

    @contextmanager
    def forked(self) -> Iterator[None]:
        """It starts behind the caller's work, and has ended before what the caller queues after the block."""
        self._fork()
        try:
            yield
        finally:
            self._join()

    def use(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def meet(self) -> None:
        """From here on, each stream sees what the other has written so far."""
        self._join()
        self._fork()

    def _fork(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    def _join(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)


ONE_STREAM = SecondStream()


class StageStream:
    """On a CPU it does nothing."""

    def __init__(self, device: torch.device, *, urgent: bool = False, captures: bool = False) -> None:
        """An `urgent` stage's kernels pass those that other stages of this process have queued.

        A stage that `captures` while it works avoids the default stream, for which torch 2.13 then waits.
        """
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            if urgent:  # each priority has streams of its own
                own = torch.cuda.Stream(device, priority=-1)
            else:
                own = stream_for("steps", device) if captures else torch.cuda.default_stream(device)
            own.wait_stream(torch.cuda.current_stream(device))  # which has loaded the weights
            self._stream = own

    def adopt(self) -> None:
        """For the rest of the calling thread. Fused kernels launch on the current device."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
