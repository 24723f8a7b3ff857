"""From noise to a latent, one update at a time. What no update changes is prepared once."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise

from torch import Tensor

from triton_omni.bagel.models import ImageModel
from triton_omni.dit.context import Context, SpanPass
from triton_omni.dit.guidance import branches_at, combine, draw_noise, schedule
from triton_omni.dit.step_cache import Forecast, computed_steps
from triton_omni.jobs import DenoiseJob
from triton_omni.kv.copies import upload


class Denoiser:
    """`advance` only queues work: it reads nothing back from the device."""

    def __init__(self, job: DenoiseJob, model: ImageModel, contexts: Mapping[str, Context]) -> None:
        device, config = model.markers.device, model.config
        self._model, self._guidance, self._contexts = model, job.guidance, contexts
        self.latent = upload(draw_noise(job.noise).view(1, -1, config.latent_size), device)

        self.steps, self._step_cache = job.time_points - 1, job.step_cache
        self._times = schedule(job.time_points, job.timestep_shift)
        self._times_on_device = upload(self._times, device)
        rows, columns = (side // config.latent_stride for side in reversed(job.size))
        self._places = model.latent_positions(rows, columns)
        self._passes: dict[tuple[Context, ...], SpanPass] = {}
        self._forecast = Forecast()

    def turns(self) -> Iterator[range]:
        """Each computed step, counted from 0, with the forecast ones that follow it."""
        starts = computed_steps(self.steps, self._branches, self._step_cache)
        return (range(*bounds) for bounds in pairwise(chain(starts, [self.steps])))

    def advance(self, turn: range) -> None:
        for step in turn:
            now, then = self._times[step : step + 2]
            if step == turn.start:
                velocities = self._compute(step)
                if self._step_cache:
                    self._forecast.record(float(now), velocities)
            else:
                velocities = self._forecast.predict(float(now), self._branches(step))
            self.latent = self.latent - combine(velocities, self._guidance) * float(now - then)

    def _branches(self, step: int) -> Sequence[str]:
        return branches_at(self._times[step], self._guidance)

    def _compute(self, step: int) -> dict[str, Tensor]:
        model, contexts = self._model, {name: self._contexts[name] for name in self._branches(step)}
        distinct = tuple(dict.fromkeys(contexts.values()))
        if distinct not in self._passes:
            self._passes[distinct] = SpanPass(model, distinct)
        patches = model.embed_patches(self.latent, self._times_on_device[step : step + 1], self._places)
        hidden = self._passes[distinct].run(model.image_expert, patches, kv_only=False)
        velocities = model.llm2vae(hidden).float()
        return {name: velocities[distinct.index(context)] for name, context in contexts.items()}
