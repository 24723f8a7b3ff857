"""The DiT stage's two jobs. Each is a load, then turns on the device, then a save.

Only the turns run on the thread that computes. Each part hands on the next.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from triton_omni.bagel.config import LATENT_PATCH
from triton_omni.bagel.geometry import Size
from triton_omni.bagel.models import ImageModel
from triton_omni.bagel.patches import patchify, unpatchify
from triton_omni.dit.context import SpanPass, make_contexts
from triton_omni.dit.denoiser import Denoiser
from triton_omni.dit.guidance import draw_noise
from triton_omni.dit.resident import ResidentSpans
from triton_omni.dit.stopwatch import Stopwatch
from triton_omni.errors import StageFailed
from triton_omni.jobs import DenoiseJob, Finished, ImageSpanJob, Stepped
from triton_omni.kv.copies import Download, Mark, side_stream, upload
from triton_omni.kv.ticket import Prefix, next_position

Save = Callable[[], Finished]
Turn = list[Stepped] | Save  # what comes of at most one pass through the transformer; the last gives the save


@dataclass(frozen=True)
class ImageSpanWork:
    job: ImageSpanJob
    model: ImageModel
    spans: ResidentSpans
    watch: Stopwatch

    def load(self) -> Iterator[Turn]:
        with self.watch.timing_host("transfer"):
            (prefix,) = self.spans.load([self.job.prefix])
            rgb = torch.from_numpy(self.spans.blobs.get(self.job.pixels))
        return self._turns(prefix, rgb)

    def _turns(self, prefix: Sequence[Tensor], rgb: Tensor) -> Iterator[Turn]:
        job, model, watch = self.job, self.model, self.watch
        size, device = Size(*job.size), model.markers.device
        stride = model.config.vit.patch if job.noise is None else model.config.latent_stride
        with watch.timing("transfer"):
            (context,) = make_contexts(model, [(prefix, next_position(job.prefix))], size.patches(stride))
            del prefix
            rgb = upload(rgb, device)
        pixels = (rgb.view(1, size.height, size.width, 3).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5
        if job.noise is not None:
            with watch.timing("vae"):
                noise = upload(draw_noise(job.noise), device)
                latent = patchify(model.vae.encode(pixels, noise), LATENT_PATCH)
        with watch.timing("prefill"):
            if job.noise is None:
                expert, patches = model.text_expert, model.vit(pixels.to(model.markers.dtype))
            else:
                clean = torch.zeros(1, device=device)
                expert, patches = model.image_expert, model.embed_latent(latent, clean, size.height // stride)
            SpanPass(model, [context], once=True).run(expert, patches, kv_only=True)
        with watch.timing("transfer"):
            kv = context.span_kv.clone(memory_format=torch.contiguous_format)  # a view would keep the prefix
        computed = Mark(device)

        def save() -> Finished:
            computed.wait()
            # `kv` is the compute stream's memory. It outlives the download, so it needs no `record_stream`.
            with watch.timing_host("transfer"), side_stream(device):
                ticket = self.spans.publish(job.publish_key, job.prefix, kv)
            return Finished(job.id, watch.read(), ticket=ticket, kernels=str(expert.kernels))

        yield save


@dataclass(frozen=True)
class DenoiseWork:
    job: DenoiseJob
    model: ImageModel
    spans: ResidentSpans
    watch: Stopwatch

    def load(self) -> Iterator[Turn]:
        distinct = list(dict.fromkeys(self.job.branches.values()))
        with self.watch.timing_host("transfer"):
            loaded = dict(zip(distinct, self.spans.load(distinct), strict=True))
        return self._turns(self._updates(loaded))

    def _turns(self, updates: Generator[Turn, None, Tensor]) -> Iterator[Turn]:
        job, model, watch = self.job, self.model, self.watch
        latent = yield from updates  # its contexts are freed before the VAE runs
        with watch.timing("vae"):
            rows = Size(*job.size).height // model.config.latent_stride
            pixels = model.vae.decode(unpatchify(latent, LATENT_PATCH, rows))[0]
            rgb = ((pixels * 0.5 + 0.5).clamp(0, 1) * 255).to(torch.uint8).permute(1, 2, 0)
            finite, *parts = map(Download, (pixels.isfinite().all(), rgb, latent))

        def save() -> Finished:
            if not finite.wait():
                raise StageFailed("the picture is not finite; check the weights and the guidance settings")
            with watch.timing_host("transfer"):
                data = [part.wait().numpy().tobytes() for part in parts]
                picture = self.spans.blobs.put(job.publish_key, *data)
            return Finished(job.id, watch.read(), picture=picture, kernels=str(model.image_expert.kernels))

        yield save

    def _updates(self, loaded: dict[Prefix, list[Tensor]]) -> Generator[Turn, None, Tensor]:
        """Branches with the same tickets get the same context."""
        job, model, watch = self.job, self.model, self.watch
        patches = Size(*job.size).patches(model.config.latent_stride)
        with watch.timing("transfer"):
            made = make_contexts(model, [(kv, next_position(path)) for path, kv in loaded.items()], patches)
        contexts = dict(zip(loaded, made, strict=True))
        del loaded
        with watch.timing("denoise"):
            denoiser = Denoiser(job, model, {name: contexts[path] for name, path in job.branches.items()})
        # A forecast step costs next to nothing, so it waits for no turn of its own.
        for steps in denoiser.turns():
            with watch.timing("denoise"):
                denoiser.advance(steps)
            yield [Stepped(job.id, step + 1, denoiser.steps) for step in steps]
        return denoiser.latent
