"""The DiT stage's two jobs, each as a generator that does one step of work for every event."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from triton_omni.bagel.config import LATENT_PATCH
from triton_omni.bagel.geometry import Size
from triton_omni.bagel.models import ImageModel
from triton_omni.bagel.patches import patchify, unpatchify
from triton_omni.dit.context import Context, run_span
from triton_omni.dit.guidance import branches_at, combine, draw_noise, schedule
from triton_omni.errors import StageFailed
from triton_omni.jobs import DenoiseJob, Finished, ImageSpanJob, Stepped
from triton_omni.kv.tensors import SpanStore
from triton_omni.kv.ticket import Prefix, Ticket, next_position


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._device = device

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.seconds[activity] += time.perf_counter() - start


def image_span(
    job: ImageSpanJob, model: ImageModel, spans: SpanStore, watch: Stopwatch
) -> Iterator[Finished]:
    size, device = Size(*job.size), model.markers.device
    with watch.timing("transfer"):
        prefix = spans.load(job.prefix)
        rgb = torch.from_numpy(spans.blobs.get(job.pixels)).to(device).view(1, size.height, size.width, 3)
    pixels = (rgb.permute(0, 3, 1, 2) / 255 - 0.5) / 0.5
    if job.noise is not None:
        with watch.timing("vae"):
            latent = patchify(model.vae.encode(pixels, draw_noise(job.noise).to(device)), LATENT_PATCH)
    with watch.timing("prefill"):
        if job.noise is None:
            expert, patches = model.text_expert, model.vit(pixels.to(model.markers.dtype))
        else:
            clean, rows = torch.zeros(1, device=device), size.height // model.config.latent_stride
            expert, patches = model.image_expert, model.embed_latent(latent, clean, rows)
        context = Context(model, prefix, next_position(job.prefix), patches.shape[1])
        run_span(model, expert, patches, [context], kv_only=True)
    with watch.timing("transfer"):
        ticket = spans.publish(job.publish_key, job.prefix, context.span_kv, positions=1)
    yield Finished(job.id, dict(watch.seconds), ticket=ticket)


def denoise(
    job: DenoiseJob, model: ImageModel, spans: SpanStore, watch: Stopwatch
) -> Iterator[Stepped | Finished]:
    size, device = Size(*job.size), model.markers.device
    rows = size.height // model.config.latent_stride
    latent = draw_noise(job.noise).view(1, -1, model.config.latent_size).to(device)
    with watch.timing("transfer"):
        contexts = _load_contexts(job.branches, model, spans, latent.shape[1])

    times = schedule(job.time_points, job.timestep_shift)
    for step in range(1, len(times)):
        with watch.timing("denoise"):
            now, then = times[step - 1], times[step]
            patches = model.embed_latent(latent, now[None].to(device), rows)
            needed = {name: contexts[name] for name in branches_at(now, job.guidance)}
            latent = latent - combine(_velocities(model, patches, needed), job.guidance) * (now - then)
        yield Stepped(job.id, step, len(times) - 1)

    with watch.timing("vae"):
        pixels = model.vae.decode(unpatchify(latent, LATENT_PATCH, rows))[0]
        if not pixels.isfinite().all():
            raise StageFailed("the picture is not finite; check the weights and the guidance settings")
        rgb = ((pixels * 0.5 + 0.5).clamp(0, 1) * 255).to(torch.uint8).permute(1, 2, 0)
    with watch.timing("transfer"):
        picture = spans.blobs.put(job.publish_key, *(x.cpu().numpy().tobytes() for x in (rgb, latent)))
    yield Finished(job.id, dict(watch.seconds), picture=picture)


def _load_contexts(
    branches: dict[str, Prefix], model: ImageModel, spans: SpanStore, patches: int
) -> dict[str, Context]:
    """Branches with the same tickets get the same context."""
    loaded: dict[Ticket, Tensor] = {}
    contexts = {
        prefix: Context(model, spans.load(prefix, loaded), next_position(prefix), patches)
        for prefix in dict.fromkeys(branches.values())
    }
    return {name: contexts[prefix] for name, prefix in branches.items()}


def _velocities(model: ImageModel, patches: Tensor, contexts: dict[str, Context]) -> dict[str, Tensor]:
    distinct = list(dict.fromkeys(contexts.values()))
    velocities = model.llm2vae(run_span(model, model.image_expert, patches, distinct, kv_only=False)).float()
    return {name: velocities[distinct.index(context)] for name, context in contexts.items()}
