"""Where a stage's threads queue their work. A thread starts on the first GPU, and on its default stream."""

from functools import cache

import torch


@cache
def stream_for(purpose: str, device: torch.device) -> "torch.cuda.Stream":
    """One for good, as torch deals out 32 in rotation, and two purposes must not end up with the same."""
    return torch.cuda.Stream(device)


class StageStream:
    """On a CPU it does nothing."""

    def __init__(self, device: torch.device, *, urgent: bool = False, captures: bool = False) -> None:
        """An `urgent` stage's kernels pass those that other stages of this process have queued.

        A stage that `captures` while it works avoids the default stream, for which torch 2.13 then waits.
        """
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            own = stream_for("steps", device) if captures else torch.cuda.default_stream(device)
            if urgent:  # each priority has streams of its own
                own = torch.cuda.Stream(device, priority=-1)
            own.wait_stream(torch.cuda.current_stream(device))  # which has loaded the weights
            self._stream = own

    def adopt(self) -> None:
        """For the rest of the calling thread. Fused kernels launch on the current device."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
