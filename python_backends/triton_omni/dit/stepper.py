"""How a latent moves from noise to a picture, given each step's velocity."""

from typing import NamedTuple

from torch import Tensor

from triton_omni.dit.sde import Sde


class MaskedSource(NamedTuple):
    latent: Tensor
    marked: Tensor  # true where the picture may depart from `latent`


class Stepper:
    """One picture's latent, advanced by Euler's method or by an `Sde`. It only queues work on the device."""

    def __init__(
        self, noise: Tensor, times: Tensor, source: MaskedSource | None = None, sde: Sde | None = None
    ) -> None:
        """`times` run from 1, which is noise, to 0. They are on the host."""
        self.latent, self.times, self.sde = noise, times, sde
        self._noise, self._source = noise, source
        self._velocity, self._time = noise, 0.0  # of the last update

    def step(self, index: int, velocity: Tensor) -> None:
        now, then = self.times[index : index + 2]
        if self.sde and index in self.sde.updates:
            self.latent = self.sde.step(index, self.latent, velocity)
        else:
            self.latent = self.latent - velocity * float(now - then)
        self._velocity, self._time = velocity, float(then)
        if source := self._source:
            noised = (1 - self._time) * source.latent + self._time * self._noise
            self.latent = self.latent.where(source.marked, noised)

    def estimate(self) -> Tensor:
        """The latent that would be reached at time 0 if the last velocity held all the way."""
        estimate = self.latent - self._velocity * self._time
        return estimate.where(self._source.marked, self._source.latent) if self._source else estimate
