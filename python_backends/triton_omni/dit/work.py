"""The DiT stage's two jobs. Each is a load, then turns on the device, then a save.

Only the turns run on the thread that computes. The load returns them, and the last one returns the save.
"""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
import torch
from torch import Tensor

from triton_omni.api.errors import StageFailed
from triton_omni.api.images import Size
from triton_omni.bagel.linear.low_rank import ScaledAdapter
from triton_omni.bagel.model.models import ImageModel
from triton_omni.bagel.model.patches import patchify, unpatchify
from triton_omni.bagel.spec.config import LATENT_PATCH
from triton_omni.bagel.spec.geometry import latent_cells
from triton_omni.device.copies import DeviceEvent, Download, side_stream, upload
from triton_omni.dit.adapters import AdapterCache
from triton_omni.dit.denoiser import Denoiser
from triton_omni.dit.guidance import draw_noise
from triton_omni.dit.span_pass import MakePass, make_branch_kvs
from triton_omni.dit.stepper import MaskedSource, Stepper
from triton_omni.dit.stopwatch import Stopwatch
from triton_omni.dit.vae_memory import VaeOutOfMemory, within_memory
from triton_omni.jobs.messages import DenoiseJob, Finished, ImageSpanJob, Stepped
from triton_omni.jobs.ticket import Prefix, Ticket, next_position
from triton_omni.kv.tensors import SpanStore

_log = logging.getLogger(__name__)

_Job = TypeVar("_Job")
Save = Callable[[], Finished]
Turn = list[Stepped] | Save  # what comes of at most one pass through the transformer; the last gives the save


@dataclass(frozen=True)
class _Work(Generic[_Job]):
    job: _Job
    model: ImageModel
    spans: SpanStore
    adapters: AdapterCache
    watch: Stopwatch
    make_pass: MakePass

    def _run_vae(self, vae: Callable[[], Tensor]) -> Tensor:
        self.model.image_expert.make_room()
        return within_memory(vae, self.spans.evict)

    def _encode(self, pixels: Tensor, noise: Tensor) -> Tensor:
        return patchify(self._run_vae(lambda: self.model.vae.encode(pixels, noise)), LATENT_PATCH)


class ImageSpanWork(_Work[ImageSpanJob]):
    def load(self) -> Iterator[Turn]:
        with self.watch.timing_host("transfer"):
            prefix = self.spans.load(self.job.prefix, self.model.markers.device)
            rgb = torch.from_numpy(self.spans.blobs.get(self.job.pixels))
            lora = self.adapters.get(self.job.lora)
        return self._turns(prefix, rgb, lora)

    def _turns(self, prefix: Sequence[Tensor], rgb: Tensor, lora: ScaledAdapter | None) -> Iterator[Turn]:
        job, model, watch = self.job, self.model, self.watch
        size, device = Size(*job.size), model.markers.device
        stride = model.config.vit.patch if job.noise is None else model.config.latent_stride
        with watch.timing("transfer"):
            (context,) = make_branch_kvs(model, [(prefix, next_position(job.prefix))], size.patches(stride))
            del prefix
            rgb = upload(rgb, device)
        pixels = _from_rgb(rgb, size)
        if job.noise is not None:
            with watch.timing("vae"):
                latent = self._encode(pixels, upload(draw_noise(job.noise), device))
        with watch.timing("prefill"):
            if job.noise is None:
                expert, patches = model.text_expert, model.vit(pixels.to(model.markers.dtype))
            else:
                clean = torch.zeros(1, device=device)
                expert, patches = model.image_expert, model.embed_latent(latent, clean, size.height // stride)
            self.make_pass(model, [context], kv_only=True).run(expert, patches, lora)
        with watch.timing("transfer"):
            kv = context.span_kv.clone(memory_format=torch.contiguous_format)  # a view would keep the prefix
        computed = DeviceEvent(device)

        def save() -> Finished:
            computed.wait()
            # `kv` is the compute stream's memory. It outlives a download, so that needs no `record_stream`.
            with watch.timing_host("transfer"), side_stream(device):
                ticket = self.spans.publish(job.publish_key, job.prefix, kv, positions=1)
            return Finished(job.id, watch.read(), ticket=ticket, kernels=str(expert.kernels))

        yield save


class DenoiseWork(_Work[DenoiseJob]):
    def load(self) -> Iterator[Turn]:
        device, spans = self.model.markers.device, dict[Ticket, Tensor]()  # branches share most of them
        distinct = dict.fromkeys(self.job.branches.values())
        with self.watch.timing_host("transfer"):
            loaded = {path: self.spans.load(path, device, spans) for path in distinct}
            blobs = msgspec.structs.astuple(self.job.inpainting) if self.job.inpainting else ()
            inpainting = [torch.from_numpy(self.spans.blobs.get(blob)) for blob in blobs]
            lora = self.adapters.get(self.job.lora)
        return self._turns(self._updates(loaded, inpainting, lora))

    def _turns(self, updates: Generator[Turn, None, Stepper]) -> Iterator[Turn]:
        job, model, watch = self.job, self.model, self.watch
        stepper = yield from updates  # its contexts are freed before the VAE runs
        latent, sde = stepper.latent, stepper.sde
        with watch.timing("vae"):
            pixels = self._decode(latent)
            finite, outputs = Download(pixels.isfinite().all()), {"pixels": _to_rgb(pixels), "latent": latent}
            downloads = {name: Download(each) for name, each in outputs.items() if name in job.output_keys}

        def save() -> Finished:
            if not finite.wait():
                causes = "noise_level, the weights" if sde else "the weights"
                raise StageFailed(f"the picture is not finite; check {causes} and the guidance settings")
            with watch.timing_host("transfer"):
                blobs = {
                    name: self.spans.blobs.put(job.output_keys[name], download.wait().numpy().tobytes())
                    for name, download in downloads.items()
                }
                if sde:
                    blobs["trajectory"] = self.spans.blobs.put(
                        job.output_keys["trajectory"], *sde.trajectory()
                    )
            return Finished(job.id, watch.read(), outputs=blobs, kernels=str(model.image_expert.kernels))

        yield save

    def _updates(
        self, loaded: dict[Prefix, list[Tensor]], inpainting: list[Tensor], lora: ScaledAdapter | None
    ) -> Generator[Turn, None, Stepper]:
        """Branches with the same tickets get the same context."""
        job, model, watch = self.job, self.model, self.watch
        patches = Size(*job.size).patches(model.config.latent_stride)
        source = self._encode_source(*inpainting) if inpainting else None  # before the contexts take room
        with watch.timing("transfer"):
            made = make_branch_kvs(model, [(kv, next_position(path)) for path, kv in loaded.items()], patches)
        contexts = dict(zip(loaded, made, strict=True))
        del loaded
        with watch.timing("denoise"):
            branches = {name: contexts[path] for name, path in job.branches.items()}
            denoiser = Denoiser(job, model, branches, self.make_pass, source, lora)
        preview_after = [denoiser.steps * k // (job.previews + 1) for k in range(1, job.previews + 1)]
        # A forecast step costs next to nothing, so it waits for no turn of its own.
        for steps in denoiser.turns():
            with watch.timing("denoise"):
                denoiser.advance(steps)
            yield [Stepped(job.id, step + 1, denoiser.steps) for step in steps]
            if steps.stop < denoiser.steps and any(count - 1 in steps for count in preview_after):
                yield [Stepped(job.id, steps.stop, denoiser.steps, self._preview(denoiser))]
        return denoiser.stepper

    def _encode_source(self, rgb: Tensor, marked: Tensor) -> MaskedSource:
        """Take the posterior's mean, so that a mask draws nothing from the request's generator."""
        size, config, device = Size(*self.job.size), self.model.config, self.model.markers.device
        with self.watch.timing("vae"):
            no_noise = torch.zeros(self.job.noise.count, device=device)
            latent = self._encode(_from_rgb(upload(rgb, device), size), no_noise)
        cells = upload(marked, device).bool().view(1, 1, *reversed(latent_cells(size, config)))
        return MaskedSource(latent, patchify(cells.expand(-1, config.vae.channels, -1, -1), LATENT_PATCH))

    def _preview(self, denoiser: Denoiser) -> bytes:
        """Return nothing if the VAE has no room beside the picture's KV. The final decoding frees that KV."""
        try:
            with self.watch.timing("preview"):
                rgb = Download(_to_rgb(self._decode(denoiser.stepper.estimate())))
        except VaeOutOfMemory as error:
            _log.warning("request %s loses a preview, as %s", self.job.request_id, error.detail)
            return b""
        return rgb.wait().numpy().tobytes()

    def _decode(self, latent: Tensor) -> Tensor:
        rows = Size(*self.job.size).height // self.model.config.latent_stride
        latent = unpatchify(latent, LATENT_PATCH, rows)
        return self._run_vae(lambda: self.model.vae.decode(latent))[0]


def _from_rgb(rgb: Tensor, size: Size) -> Tensor:
    return (rgb.view(1, size.height, size.width, 3).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5


def _to_rgb(pixels: Tensor) -> Tensor:
    return ((pixels * 0.5 + 0.5).clamp(0, 1) * 255).to(torch.uint8).permute(1, 2, 0)
