"""Flow-GRPO's noisy update, and the trajectory that a trainer computes again. All of it is in float32."""

import math

import numpy as np
import torch
from torch import Tensor

from triton_omni.api.errors import InvalidArgument
from triton_omni.device.copies import Download, upload
from triton_omni.jobs.messages import SdeWindow


class Sde:
    """The noisy updates of one picture. Until `trajectory`, it only queues work on the device."""

    def __init__(self, window: SdeWindow, seed: int, times: Tensor) -> None:
        self.updates = range(window.first, window.first + window.count)
        self._level, self._seed = window.noise_level, seed
        self._times: list[float] = times.tolist()
        if not all(self._times[i + 1] < self._times[i] and self._times[i or 1] < 1 for i in self.updates):
            raise InvalidArgument("timestep_shift and num_inference_steps leave sde_window an empty update")
        # Each latent leaves the device at once, as the memory plan has no room for a trajectory.
        self._latents: list[Download] = []
        self._log_probs: list[Download] = []

    def step(self, index: int, latent: Tensor, velocity: Tensor) -> Tensor:
        now, then = self._times[index : index + 2]
        # At time 1 the variance would be infinite, so the trainers divide by the next time's distance.
        variance, dt = self._level**2 * now / (1 - (now if index else then)), then - now
        drift = variance / (2 * now)
        mean = latent * (1 + drift * dt) + velocity * ((1 + drift * (1 - now)) * dt)
        spread = math.sqrt(variance * -dt)
        following = mean + spread * upload(self._noise(index, latent.shape), latent.device)
        # This uses the rounded latent instead of the noise, as a trainer does.
        self._log_probs.append(Download(((following - mean) / spread).square().mean() / -2))
        self._latents += map(Download, [following] if self._latents else [latent, following])
        return following

    def trajectory(self) -> list[memoryview]:
        """Return the latents, the times and the log-probabilities, as pieces of one blob."""
        times = torch.tensor([self._times[index] for index in self.updates], dtype=torch.float32)
        log_probs = torch.stack([each.wait() for each in self._log_probs])
        tensors = *(each.wait() for each in self._latents), times, log_probs
        return [each.flatten().view(torch.uint8).numpy().data for each in tensors]

    def _noise(self, index: int, shape: torch.Size) -> Tensor:
        """Each update has a generator of its own, so its noise is the same in any window."""
        generator = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(index,)))
        return torch.from_numpy(generator.standard_normal(shape, np.float32))
