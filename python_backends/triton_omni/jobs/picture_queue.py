"""The order in which pictures are drawn, and when each will end. A pure state machine.

The picture with the highest response ratio goes next. That is the work done since it came, plus its own work,
divided by its own. So equal pictures go in order of arrival, a short one soon passes a long one, and a long
one's turn comes as it waits. Each level of priority multiplies the ratio.
"""

from dataclasses import dataclass

from triton_omni.api.errors import Overloaded, too_late
from triton_omni.api.request import DEFAULT_PRIORITY
from triton_omni.jobs.costs import StepCosts, Work
from triton_omni.jobs.ranking import Ranking

_WEIGHT_A_LEVEL = 8.0
# Steps vary, and a picture that times out at its last step has wasted them all. Admission asks for more time
# to spare than the start does, so that a picture is seldom refused after its spans have been computed.
ADMISSION_MARGIN, START_MARGIN = 1.33, 1.1
_WAITING_MARGIN = 1.03


@dataclass
class _Picture:
    work: Work
    deadline: float
    arrived: float  # as `_done` counts
    step: int = 0


class PictureQueue:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self._pictures: dict[str, _Picture] = {}
        self._ranking = Ranking()
        self._done = 0.0  # the size of all steps so far, which needs no clock and no measurement

    def __len__(self) -> int:
        return len(self._pictures)

    def __contains__(self, name: str) -> bool:
        return name in self._pictures

    def order(self) -> list[str]:
        return sorted(self._pictures, key=lambda name: -self._ratio(name))

    def has_started(self, name: str) -> bool:
        return self._pictures[name].step > 0

    def add(self, name: str, work: Work, priority: int, deadline: float) -> None:
        self._pictures[name] = _Picture(work, deadline, self._done)
        self._ranking.add(name, priority)

    def advance(self, name: str, step: int) -> None:
        picture = self._pictures[name]
        self._done += picture.work.size * (step - picture.step) / picture.work.steps
        picture.step = step

    def remove(self, name: str) -> None:
        if picture := self._pictures.pop(name, None):
            self._ranking.remove(name, served=picture.step > 0)

    def own_seconds(self, name: str) -> float:
        picture = self._pictures[name]
        return self.costs.seconds(picture.work) * (1 - picture.step / picture.work.steps)

    def lateness(
        self, stage: str, name: str, now: float, margin: float, waiting_s: float
    ) -> Overloaded | None:
        """The refusal of a picture that would miss its deadline if it waited for `waiting_s`."""
        needed_s = _WAITING_MARGIN * waiting_s + margin * self.own_seconds(name)
        left_s = self._pictures[name].deadline - now
        return too_late(stage, needed_s, left_s) if needed_s > left_s else None

    def seconds_to_wait(self, name: str, now: float, replicas: int = 1) -> float:
        """Estimate how long others delay the newest picture. None of them runs past its own deadline."""
        picture, own_s = self._pictures[name], self.own_seconds(name)
        ahead_s = longer_s = highest = 0.0
        for other_name in self.order():
            other = self._pictures[other_name]
            seconds = max(0, min(self.own_seconds(other_name), other.deadline - now - ahead_s / replicas))
            if self._ageing(other_name) < self._ageing(name):
                longer_s, highest = longer_s + seconds, max(highest, self._ratio(other_name))
            elif other is not picture:
                ahead_s += seconds
        until_it_passes_s = (highest / self._weight(name) - 1) * own_s
        waiting_s = min(max(ahead_s, until_it_passes_s), ahead_s + longer_s)
        return max(0, (waiting_s + own_s) / replicas - own_s)

    def _weight(self, name: str) -> float:
        return _WEIGHT_A_LEVEL ** (DEFAULT_PRIORITY - self._ranking[name])

    def _ageing(self, name: str) -> float:
        return self._weight(name) / self._pictures[name].work.size

    def _ratio(self, name: str) -> float:
        return self._weight(name) + self._ageing(name) * (self._done - self._pictures[name].arrived)
