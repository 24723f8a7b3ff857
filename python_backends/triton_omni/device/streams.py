"""CUDA streams beside the caller's. Only the device ever waits here."""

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
