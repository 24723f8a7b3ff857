"""Where a stage's threads queue their work. A thread starts on the first GPU, and on its default stream."""

import torch

from triton_omni.device.streams import stream_for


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
