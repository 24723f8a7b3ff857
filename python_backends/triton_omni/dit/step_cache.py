"""Chooses the steps that run the transformer, and forecasts the velocities of the other steps.

The choice reads no tensor, so it never waits for the device, and a request's work is known in advance.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from triton_omni.jobs.costs import computed_gaps


def computed_steps(
    steps: int, branches_of: Callable[[int], Sequence[str]], step_cache: float
) -> Iterator[int]:
    """Yield the steps to compute, evenly spaced. It is lazy, so a huge step count blocks no other job.

    The last step is always computed, as the velocity changes fastest at the end.
    """
    last, gaps = steps - 1, computed_gaps(steps, step_cache)
    spread = (round(last * index / gaps) for index in range(gaps + 1))
    due = next(spread)
    for step in range(steps):
        if step == due:
            yield step
            due = next(spread, steps)
        elif set(branches_of(step)) - set(branches_of(step - 1)):
            yield step  # a new guidance branch has no earlier value to forecast from


@dataclass(frozen=True)
class _Trend:
    time: float
    value: Tensor
    slope: Tensor
    trust: Tensor | float = 0.0  # the share of the slope that is followed, for each token

    def at(self, time: float) -> Tensor:
        return self.value + self.slope * (self.trust * (time - self.time))

    def continued(self, time: float, value: Tensor) -> "_Trend":
        if time == self.time:  # an extreme `timestep_shift` rounds several times to one
            return _Trend(time, value, self.slope, self.trust)
        slope = (value - self.value) / (time - self.time)
        # A full slope overshoots, so it is scaled by how well the previous slope predicted this one.
        came_true = (slope * self.slope).sum(-1, True) / (self.slope.square().sum(-1, True) + 1e-12)
        return _Trend(time, value, slope, came_true.nan_to_num().clamp(0, 1))


class Forecast:
    """Extrapolates `gen`'s velocity, and each other branch's difference from it, linearly in time.

    Guidance multiplies those differences, so they must not pick up the errors of two separate forecasts.
    """

    def __init__(self) -> None:
        self._trends: dict[str, _Trend] = {}

    def record(self, time: float, velocities: Mapping[str, Tensor]) -> None:
        for name, velocity in velocities.items():
            value = velocity if name == "gen" else velocity - velocities["gen"]
            trend = self._trends.get(name)
            self._trends[name] = (
                trend.continued(time, value) if trend else _Trend(time, value, torch.zeros_like(value))
            )

    def predict(self, time: float, branches: Sequence[str]) -> dict[str, Tensor]:
        plain = self._trends["gen"].at(time)
        return {name: plain if name == "gen" else plain + self._trends[name].at(time) for name in branches}
