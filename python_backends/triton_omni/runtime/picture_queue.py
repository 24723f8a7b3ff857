"""The order in which pictures are drawn, and when each will end. A pure state machine.

The highest response ratio goes next: the work done since a picture came, plus its own, over its own. So equal
pictures go in order of arrival, a short one soon passes a long one, and a long one's turn comes as it ages.
"""

from dataclasses import dataclass

from triton_omni.api.request import DEFAULT_PRIORITY
from triton_omni.runtime.costs import StepCosts, Work

_WEIGHT_A_LEVEL = 8.0


@dataclass
class _Picture:
    work: Work
    deadline: float
    weight: float  # from its priority
    arrived: float  # as `_done` counts
    step: int = 0

    @property
    def ageing(self) -> float:
        return self.weight / self.work.size

    def ratio(self, done: float) -> float:
        return self.weight + self.ageing * (done - self.arrived)


class PictureQueue:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self._pictures: dict[str, _Picture] = {}
        self._done = 0.0  # the size of all steps so far, which needs no clock and no measurement

    def __len__(self) -> int:
        return len(self._pictures)

    def __contains__(self, name: str) -> bool:
        return name in self._pictures

    def order(self) -> list[str]:
        return sorted(self._pictures, key=lambda name: -self._pictures[name].ratio(self._done))

    def has_started(self, name: str) -> bool:
        return self._pictures[name].step > 0

    def add(self, name: str, work: Work, priority: int, deadline: float) -> None:
        weight = _WEIGHT_A_LEVEL ** (DEFAULT_PRIORITY - (priority or DEFAULT_PRIORITY))
        self._pictures[name] = _Picture(work, deadline, weight, self._done)

    def advance(self, name: str, step: int) -> None:
        picture = self._pictures[name]
        self._done += picture.work.size * (step - picture.step) / picture.work.steps
        picture.step = step

    def remove(self, name: str) -> None:
        self._pictures.pop(name, None)

    def own_seconds(self, name: str) -> float:
        picture = self._pictures[name]
        return self.costs.seconds(picture.work) * (1 - picture.step / picture.work.steps)

    def seconds_to_finish(self, name: str, now: float, replicas: int = 1) -> float:
        """For the newest picture, if no other comes. Those ahead take time only until their own deadlines."""
        picture, own_s = self._pictures[name], self.own_seconds(name)
        ahead_s = longer_s = highest = 0.0
        for other_name in self.order():
            other = self._pictures[other_name]
            seconds = max(0, min(self.own_seconds(other_name), other.deadline - now - ahead_s / replicas))
            if other.ageing < picture.ageing:
                longer_s, highest = longer_s + seconds, max(highest, other.ratio(self._done))
            elif other is not picture:
                ahead_s += seconds
        until_it_passes_s = (highest / picture.weight - 1) * own_s
        waiting_s = min(max(ahead_s, until_it_passes_s), ahead_s + longer_s)
        return max(own_s, (waiting_s + own_s) / replicas)
