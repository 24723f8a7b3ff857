"""How a latent moves from noise to a picture, given each step's velocity."""

from torch import Tensor


class Stepper:
    """One picture's latent, advanced by Euler's method. It only queues work on the device."""

    def __init__(self, noise: Tensor, times: Tensor) -> None:
        """`times` run from 1, which is noise, to 0. They are on the host."""
        self.latent, self.times = noise, times
        self._velocity, self._time = noise, 0.0  # of the last update

    def step(self, index: int, velocity: Tensor) -> None:
        now, then = self.times[index : index + 2]
        self.latent = self.latent - velocity * float(now - then)
        self._velocity, self._time = velocity, float(then)

    def estimate(self) -> Tensor:
        """The latent that would be reached at time 0 if the last velocity held all the way."""
        return self.latent - self._velocity * self._time
