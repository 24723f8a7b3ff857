"""What a client is told as its request runs. It hears each thing once, even if the request runs twice."""

from triton_omni.coordinator.errand import Errand
from triton_omni.errors import StageFailed

_DIVERGED = "coordinator: cached KV was lost, and computing it again changed text that had been sent"


class Narrator:
    def __init__(self, errand: Errand) -> None:
        self._errand = errand
        self._said: list[str] = []
        self._to_repeat = ""  # said by an earlier run, and not yet reached by this one
        self._last_step = 0

    def start_again(self) -> None:
        self._to_repeat = "".join(self._said)

    def say(self, text: str) -> None:
        repeated, new = text[: len(self._to_repeat)], text[len(self._to_repeat) :]
        if not self._to_repeat.startswith(repeated):  # only on a GPU, where two runs can differ
            raise StageFailed(_DIVERGED)
        self._to_repeat = self._to_repeat[len(repeated) :]
        if new:
            self._said.append(new)
            self._errand.report("text", new)

    def finish(self, text: str) -> None:
        self.say(text)
        if self._to_repeat:
            raise StageFailed(_DIVERGED)

    def step(self, step: int, steps: int) -> None:
        if step > self._last_step:
            self._last_step = step
            self._errand.report("step", step=step, steps=steps)
