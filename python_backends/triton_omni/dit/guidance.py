"""The noise, the schedule and classifier-free guidance. All of it is in float32."""

from collections.abc import Mapping

import torch
from torch import Tensor

from triton_omni.jobs.messages import Guidance, Noise


def draw_noise(noise: Noise) -> Tensor:
    """The generator is always on the CPU, so that a seed means the same noise on every device."""
    generator = torch.Generator().manual_seed(noise.seed)
    for count in noise.earlier:
        torch.randn(count, generator=generator, dtype=torch.float32)
    return torch.randn(noise.count, generator=generator, dtype=torch.float32)


def schedule(points: int, shift: float) -> Tensor:
    """Times from 1, which is noise, to 0."""
    even = torch.linspace(1, 0, points, dtype=torch.float32)
    times: Tensor = shift * even / (1 + (shift - 1) * even)
    return times


def branches_at(time: Tensor, guidance: Guidance) -> list[str]:
    """The branches whose velocities the step at `time` needs."""
    low, high = guidance.interval
    if guidance.text_scale <= 1 or not low < time <= high:
        return ["gen"]
    return ["gen", "cfg_text", "cfg_img"] if guidance.image_scale > 1 else ["gen", "cfg_text"]


def combine(velocities: Mapping[str, Tensor], guidance: Guidance) -> Tensor:
    """The velocity to follow, given those of `branches_at`."""
    plain = velocities["gen"]
    if len(velocities) == 1:
        return plain

    def away_from(branch: str, scale: float, velocity: Tensor) -> Tensor:
        return velocities[branch] + scale * (velocity - velocities[branch])

    def by_image(velocity: Tensor) -> Tensor:
        return away_from("cfg_img", guidance.image_scale, velocity) if "cfg_img" in velocities else velocity

    def renormed(velocity: Tensor) -> Tensor:
        over = None if guidance.renorm_type == "global" else -1
        ratio: Tensor = plain.norm(dim=over, keepdim=True) / (velocity.norm(dim=over, keepdim=True) + 1e-8)
        return velocity * ratio.clamp(guidance.renorm_min, 1)

    by_text = away_from("cfg_text", guidance.text_scale, plain)
    if guidance.renorm_type == "text_channel":
        return by_image(renormed(by_text))
    return renormed(by_image(by_text))
