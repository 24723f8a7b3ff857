"""Tells a client how one part of its answer is coming along."""

from collections.abc import Callable, Sequence
from typing import Any

from triton_omni.api.errors import StageFailed
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.jobs.messages import Picture, PictureFile

_DIVERGED = "coordinator: cached KV was lost, and computing it again changed what had been sent"


class PartProgress:
    """The client hears each thing once, even if the request has to run again."""

    def __init__(self, context: RequestContext, on_step: Callable[[int], None], part: int) -> None:
        self._context, self._on_step, self._part = context, on_step, part
        self._sent: list[str] = []
        self._to_repeat = ""  # what an earlier run has sent, and this one has not yet reached
        self._logprobs_sent = self._logprobs_reached = 0
        self._last_step = 0
        self._previewed_steps: list[int] = []
        self._file = b""

    def begin_text(self) -> None:
        self._to_repeat, self._logprobs_reached = "".join(self._sent), 0

    def text(self, text: str, logprobs: Sequence[dict[str, Any]] = ()) -> None:
        repeated, new = text[: len(self._to_repeat)], text[len(self._to_repeat) :]
        if not self._to_repeat.startswith(repeated):  # two runs can differ, as on unlike replicas
            raise StageFailed(_DIVERGED)
        self._to_repeat = self._to_repeat[len(repeated) :]
        unsent = logprobs[max(self._logprobs_sent - self._logprobs_reached, 0) :]
        self._logprobs_reached += len(logprobs)
        self._logprobs_sent += len(unsent)
        if new or unsent:
            self._sent.append(new)
            details: dict[str, Any] = {"logprobs": unsent} if unsent else {}
            self._context.report("text", new, part=self._part, **details)

    def end_text(self, text: str) -> None:
        self.text(text)
        if self._to_repeat:
            raise StageFailed(_DIVERGED)

    def step(self, step: int, steps: int) -> None:
        if step > self._last_step:
            self._last_step = step
            self._on_step(step)
            self._context.report("step", part=self._part, step=step, steps=steps)

    def preview(self, step: int, steps: int, picture: Picture) -> None:
        if step > max(self._previewed_steps, default=0):
            place = {"part": self._part, "index": len(self._previewed_steps), "step": step, "steps": steps}
            self._previewed_steps.append(step)
            width, height = picture.size
            self._context.report("preview", "", picture.encode(), b"", **place, width=width, height=height)

    def picture(self, picture: Picture) -> PictureFile:
        file, (width, height) = picture.encode(), picture.size
        if not self._file:
            self._file = file
            self._context.report("image", picture=file, part=self._part, width=width, height=height)
        elif file != self._file:
            raise StageFailed(_DIVERGED)
        return PictureFile(file, picture.latent)
