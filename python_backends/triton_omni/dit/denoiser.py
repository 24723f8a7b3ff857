"""Computes or forecasts each step's guided velocity, and hands it to the stepper."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise

from torch import Tensor

from triton_omni.bagel.linear.low_rank import ScaledAdapter
from triton_omni.bagel.model.models import ImageModel
from triton_omni.device.copies import upload
from triton_omni.dit.guidance import branches_at, combine, draw_noise, schedule
from triton_omni.dit.sde import Sde
from triton_omni.dit.span_pass import BranchKv, MakePass, SpanPass
from triton_omni.dit.step_cache import Forecast, computed_steps
from triton_omni.dit.stepper import MaskedSource, Stepper
from triton_omni.jobs.messages import DenoiseJob


class Denoiser:
    """`advance` only queues work: it reads nothing back from the device."""

    def __init__(
        self,
        job: DenoiseJob,
        model: ImageModel,
        contexts: Mapping[str, BranchKv],
        make_pass: MakePass = SpanPass,
        source: MaskedSource | None = None,
        lora: ScaledAdapter | None = None,
    ) -> None:
        device, config = model.markers.device, model.config
        self._model, self._guidance, self._contexts = model, job.guidance, contexts
        self._lora = lora
        self.steps, self._step_cache = job.time_points - 1, job.step_cache
        noise = upload(draw_noise(job.noise).view(1, -1, config.latent_size), device)
        times = schedule(job.time_points, job.timestep_shift)
        sde = Sde(job.sde, job.noise.seed, times) if job.sde else None
        self.stepper = Stepper(noise, times, source, sde)
        self._times_on_device = upload(self.stepper.times, device)
        rows, columns = (side // config.latent_stride for side in reversed(job.size))
        self._places = model.latent_positions(rows, columns)
        self._passes: dict[tuple[BranchKv, ...], SpanPass] = {}
        self._make_pass = make_pass
        self._forecast = Forecast()

    def turns(self) -> Iterator[range]:
        """Yield each computed step, counted from 0, together with the forecast ones that follow it."""
        starts = computed_steps(self.steps, self._branches, self._step_cache)
        return (range(*bounds) for bounds in pairwise(chain(starts, [self.steps])))

    def advance(self, turn: range) -> None:
        for step in turn:
            now = float(self.stepper.times[step])
            if step == turn.start:
                velocities = self._compute(step)
                if self._step_cache:
                    self._forecast.record(now, velocities)
            else:
                velocities = self._forecast.predict(now, self._branches(step))
            self.stepper.step(step, combine(velocities, self._guidance))

    def _branches(self, step: int) -> Sequence[str]:
        return branches_at(self.stepper.times[step], self._guidance)

    def _compute(self, step: int) -> dict[str, Tensor]:
        model, contexts = self._model, {name: self._contexts[name] for name in self._branches(step)}
        distinct = tuple(dict.fromkeys(contexts.values()))
        if distinct not in self._passes:
            self._passes[distinct] = self._make_pass(model, distinct)
        patches = model.embed_patches(
            self.stepper.latent, self._times_on_device[step : step + 1], self._places
        )
        result = self._passes[distinct].run(model.image_expert, patches, self._lora)
        assert result is not None
        velocities = result.float()
        return {name: velocities[distinct.index(context)] for name, context in contexts.items()}
