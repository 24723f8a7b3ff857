"""What a client is told as its request runs. It hears each thing once, even if the request runs twice."""

from collections.abc import Callable

from triton_omni.api.errors import StageFailed
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.jobs.messages import Picture

_DIVERGED = "coordinator: cached KV was lost, and computing it again changed text that had been sent"


class ProgressReporter:
    def __init__(self, context: RequestContext, on_step: Callable[[int], None]) -> None:
        self._context, self._on_step = context, on_step
        self._sent: list[str] = []
        self._to_repeat = ""  # said by an earlier run, and not yet reached by this one
        self._last_step = 0
        self._previewed: list[int] = []  # steps

    def start_again(self) -> None:
        self._to_repeat = "".join(self._sent)

    def text(self, text: str) -> None:
        repeated, new = text[: len(self._to_repeat)], text[len(self._to_repeat) :]
        if not self._to_repeat.startswith(repeated):  # two runs can differ, as on unlike replicas
            raise StageFailed(_DIVERGED)
        self._to_repeat = self._to_repeat[len(repeated) :]
        if new:
            self._sent.append(new)
            self._context.report("text", new)

    def finish(self, text: str) -> None:
        self.text(text)
        if self._to_repeat:
            raise StageFailed(_DIVERGED)

    def step(self, step: int, steps: int) -> None:
        if step > self._last_step:
            self._last_step = step
            self._on_step(step)
            self._context.report("step", step=step, steps=steps)

    def preview(self, step: int, steps: int, picture: Picture) -> None:
        if step > max(self._previewed, default=0):
            index, (width, height) = len(self._previewed), picture.size
            self._previewed.append(step)
            self._context.report(
                "preview",
                "",
                picture.encode(),
                index=index,
                step=step,
                steps=steps,
                width=width,
                height=height,
            )
