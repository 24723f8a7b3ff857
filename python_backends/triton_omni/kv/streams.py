"""Where a stage's threads queue their work. A thread starts on the first GPU, and on its default stream."""

import torch


class StageStream:
    """On a CPU it does nothing."""

    def __init__(self, device: torch.device, *, urgent: bool = False) -> None:
        """An `urgent` stage's kernels pass those that other stages of this process have queued."""
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            # torch deals streams out in rotation, by priority, so an urgent one is never the KV copies'.
            own = torch.cuda.Stream(device, priority=-1) if urgent else torch.cuda.default_stream(device)
            own.wait_stream(torch.cuda.current_stream(device))  # which has loaded the weights
            self._stream = own

    def adopt(self) -> None:
        """For the rest of the calling thread. Fused kernels launch on the current device."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
