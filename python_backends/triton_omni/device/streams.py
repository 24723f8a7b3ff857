"""The CUDA streams of the stages and of their side work. Nothing here blocks the host."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch


@cache
def stream_for(purpose: str, device: torch.device) -> "torch.cuda.Stream":
    """Return the one stream for `purpose`. torch hands out 32 in rotation, so new ones could collide."""
    return torch.cuda.Stream(device)


class SecondStream:
    """A stream on which small work overlaps the caller's. Without a `stream`, all work stays in order."""

    def __init__(self, stream: "torch.cuda.Stream | None" = None) -> None:
        self._stream = stream

    @contextmanager
    def forked(self) -> Iterator[None]:
        """Order this stream after the caller's earlier work, and the caller's later work after the block."""
        self._fork()
        try:
            yield
        finally:
            self._join()

    def use(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def meet(self) -> None:
        """Make each stream wait for the work that the other has queued so far."""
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
    """The stream that all threads of a stage use. On a CPU it does nothing."""

    def __init__(self, device: torch.device, *, urgent: bool = False, captures: bool = False) -> None:
        """An `urgent` stage's kernels overtake those that other stages of this process have queued.

        A stage that `captures` graphs while it works avoids the default stream, which torch 2.13 waits for.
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
        """Make the stream and its device current for the calling thread, as fused kernels launch there."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
