"""The DiT stage's two jobs, each as a generator that does one turn of work at a time."""

from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor

from triton_omni.bagel.config import LATENT_PATCH
from triton_omni.bagel.geometry import Size
from triton_omni.bagel.models import ImageModel
from triton_omni.bagel.patches import patchify, unpatchify
from triton_omni.dit.context import Context, SpanPass, make_contexts
from triton_omni.dit.denoiser import Denoiser
from triton_omni.dit.guidance import draw_noise
from triton_omni.dit.stopwatch import Stopwatch
from triton_omni.errors import StageFailed
from triton_omni.jobs import DenoiseJob, Finished, ImageSpanJob, Stepped
from triton_omni.kv.copies import Download, upload
from triton_omni.kv.tensors import SpanStore
from triton_omni.kv.ticket import Ticket, next_position

Turn = Sequence[Stepped | Finished]  # the events of at most one pass through the transformer


def image_span(job: ImageSpanJob, model: ImageModel, spans: SpanStore, watch: Stopwatch) -> Iterator[Turn]:
    size, device = Size(*job.size), model.markers.device
    stride = model.config.vit.patch if job.noise is None else model.config.latent_stride
    with watch.timing("transfer"):
        prefix = spans.load(job.prefix, device), next_position(job.prefix)
        (context,) = make_contexts(model, [prefix], size.patches(stride))
        del prefix
        rgb = upload(torch.from_numpy(spans.blobs.get(job.pixels)), device)
    pixels = (rgb.view(1, size.height, size.width, 3).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5
    if job.noise is not None:
        with watch.timing("vae"):
            latent = patchify(model.vae.encode(pixels, upload(draw_noise(job.noise), device)), LATENT_PATCH)
    with watch.timing("prefill"):
        if job.noise is None:
            expert, patches = model.text_expert, model.vit(pixels.to(model.markers.dtype))
        else:
            clean = torch.zeros(1, device=device)
            expert, patches = model.image_expert, model.embed_latent(latent, clean, size.height // stride)
        SpanPass(model, [context]).run(expert, patches, kv_only=True)
    with watch.timing("transfer"):
        ticket = spans.publish(job.publish_key, job.prefix, context.span_kv, positions=1)
    yield [Finished(job.id, watch.read(), ticket=ticket, kernels=str(expert.kernels))]


def denoise(job: DenoiseJob, model: ImageModel, spans: SpanStore, watch: Stopwatch) -> Iterator[Turn]:
    latent = yield from _updates(job, model, spans, watch)  # its contexts are freed before the VAE runs
    with watch.timing("vae"):
        rows = Size(*job.size).height // model.config.latent_stride
        pixels = model.vae.decode(unpatchify(latent, LATENT_PATCH, rows))[0]
        rgb = ((pixels * 0.5 + 0.5).clamp(0, 1) * 255).to(torch.uint8).permute(1, 2, 0)
        finite, *parts = map(Download, (pixels.isfinite().all(), rgb, latent))
    if not finite.wait():
        raise StageFailed("the picture is not finite; check the weights and the guidance settings")
    with watch.timing("transfer"):
        picture = spans.blobs.put(job.publish_key, *(part.wait().numpy().tobytes() for part in parts))
    yield [Finished(job.id, watch.read(), picture=picture, kernels=str(model.image_expert.kernels))]


def _updates(
    job: DenoiseJob, model: ImageModel, spans: SpanStore, watch: Stopwatch
) -> Generator[Turn, None, Tensor]:
    with watch.timing("transfer"):
        contexts = _load_contexts(job, model, spans)
    with watch.timing("denoise"):
        denoiser = Denoiser(job, model, contexts)
    # A forecast step costs next to nothing, so it waits for no turn of its own.
    for steps in denoiser.turns():
        with watch.timing("denoise"):
            denoiser.advance(steps)
        yield [Stepped(job.id, step + 1, denoiser.steps) for step in steps]
    return denoiser.latent


def _load_contexts(job: DenoiseJob, model: ImageModel, spans: SpanStore) -> dict[str, Context]:
    """Branches with the same tickets get the same context."""
    patches, device = Size(*job.size).patches(model.config.latent_stride), model.markers.device
    loaded: dict[Ticket, Tensor] = {}
    distinct = list(dict.fromkeys(job.branches.values()))
    prefixes = [(spans.load(prefix, device, loaded), next_position(prefix)) for prefix in distinct]
    contexts = dict(zip(distinct, make_contexts(model, prefixes, patches), strict=True))
    return {name: contexts[prefix] for name, prefix in job.branches.items()}
