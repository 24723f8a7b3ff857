"""From noise to a latent, one update at a time. What no update changes is prepared once."""

from collections.abc import Mapping

from torch import Tensor

from triton_omni.bagel.geometry import Size
from triton_omni.bagel.models import ImageModel
from triton_omni.dit.context import Context, SpanPass
from triton_omni.dit.guidance import branches_at, combine, draw_noise, schedule
from triton_omni.dit.step_cache import Forecast, computed_steps
from triton_omni.jobs import DenoiseJob
from triton_omni.kv.copies import upload


class Denoiser:
    """`advance` only queues work: it reads nothing back from the device, and sends it no tensor."""

    def __init__(self, job: DenoiseJob, model: ImageModel, contexts: Mapping[str, Context]) -> None:
        device, config = model.markers.device, model.config
        self._model, self._guidance, self._contexts = model, job.guidance, contexts
        self.latent = upload(draw_noise(job.noise).view(1, -1, config.latent_size), device)

        times = schedule(job.time_points, job.timestep_shift)
        self._times: list[float] = times.tolist()
        self._strides: list[float] = (times[:-1] - times[1:]).tolist()
        self._branches = [tuple(branches_at(time, job.guidance)) for time in times[:-1]]
        computed = computed_steps(self._branches, job.step_cache)
        self._forecast = Forecast() if len(computed) < self.steps else None

        size = Size(*job.size)
        self._places = model.latent_positions(
            *(side // config.latent_stride for side in (size.height, size.width))
        )
        self._timings = dict(zip(computed, model.embed_time(upload(times[computed], device)), strict=True))
        self._passes = {
            names: SpanPass(model, list(dict.fromkeys(contexts[name] for name in names)))
            for names in set(self._branches)
        }

    @property
    def steps(self) -> int:
        return len(self._branches)

    def computes(self, step: int) -> bool:
        """Whether `step`, counted from 0, runs the transformer."""
        return step in self._timings

    def advance(self, step: int) -> None:
        if self._forecast and not self.computes(step):
            velocities = self._forecast.predict(self._times[step], self._branches[step])
        else:
            velocities = self._compute(step)
            if self._forecast:
                self._forecast.record(self._times[step], velocities)
        self.latent = self.latent - combine(velocities, self._guidance) * self._strides[step]

    def _compute(self, step: int) -> dict[str, Tensor]:
        model, names = self._model, self._branches[step]
        patches = model.embed_patches(self.latent, self._timings[step], self._places)
        span = self._passes[names]
        velocities = model.llm2vae(span.run(model.image_expert, patches, kv_only=False)).float()
        return {name: velocities[span.contexts.index(self._contexts[name])] for name in names}
