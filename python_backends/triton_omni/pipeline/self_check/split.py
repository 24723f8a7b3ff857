"""Checks, whenever ranks start, that a pass split over them agrees with the same pass on the leader."""

import logging

import torch
from torch import Tensor

from triton_omni.api.errors import SetupError
from triton_omni.bagel.linear.low_rank import ScaledAdapter
from triton_omni.bagel.model.models import ImageModel
from triton_omni.dit.span_pass import MakePass, SpanPass, make_branch_kvs
from triton_omni.pipeline.self_check import verdict
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)


def check_split(model: ImageModel, settings: Settings, split: MakePass) -> None:
    """Without `self_check` the passes still run, as the first prepares kernels and connections."""
    count = 3 * settings.dit_parallel - 1  # every rank has patches, and the last has padding too
    noise = torch.randn(1, count, model.config.latent_size, generator=torch.Generator().manual_seed(0))
    device = model.markers.device
    places = model.latent_positions.weight[torch.arange(count, device=device) % model.config.latent_grid**2]
    patches = model.embed_patches(noise.to(device), torch.ones(1, device=device), places)

    def run(
        make_pass: MakePass, lora: ScaledAdapter | None, *prefixes: tuple[list[Tensor], int]
    ) -> tuple[Tensor, Tensor]:
        contexts = make_branch_kvs(model, prefixes, count)
        velocities = make_pass(model, contexts).run(model.image_expert, patches, lora)
        assert velocities is not None
        return torch.cat([context.span_kv for context in contexts], 3).cpu(), velocities.float().cpu()

    prefixes: list[tuple[list[Tensor], int]] = [([run(SpanPass, None, ([], 0))[0].to(device)], 1), ([], 0)]
    what, errors = "of a split pass differ from an unsplit one's", list[verdict.Difference]()
    for lora in None, *map(ScaledAdapter, model.image_expert.adapters.values()):
        kv, velocities = run(split, lora, *prefixes)
        own_kv, own_velocities = run(SpanPass, lora, *prefixes)
        errors += verdict.kv_errors(kv, own_kv, what)
        # Velocities get the values' tolerance, as both are plain projections of a normed state.
        error = verdict.relative_error(velocities, own_velocities)
        errors.append(verdict.Difference(f"the velocities {what}", error, of_values=True))
    if not settings.self_check:
        return
    largest = verdict.largest(
        errors, settings, lambda reason: SetupError(f"the ranks failed their self-check: {reason}")
    )
    _log.info("the %d ranks passed their self-check, within %.2g", settings.dit_parallel, largest)
