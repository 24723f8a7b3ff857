"""A trainer's side of a rollout: Flow-GRPO's log-probabilities, from `PlainBagel`'s velocities."""

import io
from itertools import pairwise

import numpy as np
import torch
from PIL import Image

from tests.support.workload import EDIT, PICTURE

# The trainers' recipe.
_RECIPE = {"num_inference_steps": 15, "cfg_interval": (0.0, 1.0), "noise_level": 1.3, "sde_window": (0, 2)}
ROLLOUT = {**PICTURE, **_RECIPE, "width": 64, "height": 48}
EDIT_ROLLOUT = {**EDIT, **_RECIPE, "num_inference_steps": 6, "noise_level": 0.7, "sde_window": (2, 3)}


def as_bytes(result):
    return result.image_bytes, [values.tobytes() for values in result.trajectory]


def recomputed(plain, result, source=None):
    """The log-probability of each update of `result`, which is a draw or an edit of the file `source`."""
    request, latents = result.info["request"], torch.from_numpy(result.trajectory.latents.copy())
    even = torch.linspace(1, 0, request["num_inference_steps"])
    times = request["timestep_shift"] * even / (1 + (request["timestep_shift"] - 1) * even)
    first, count = request.get("sde_window", (0, len(times) - 1))
    assert result.trajectory.times.tolist() == times[first : first + count].tolist()
    generator, log_probs = torch.Generator().manual_seed(request["seed"]), []
    seen = plain.source(Image.open(io.BytesIO(source)), generator) if source else []
    for step, (before, after) in enumerate(pairwise(latents), first):
        t, dt = times[step], times[step + 1] - times[step]
        velocity = _guided(plain, request, seen, before, float(t))
        sigma = request["noise_level"] * (t / (1 - (times[1] if t == 1 else t))).sqrt()
        mean = before * (1 + sigma**2 / (2 * t) * dt) + velocity * (1 + sigma**2 * (1 - t) / (2 * t)) * dt
        log_probs.append(float((-((after - mean) ** 2) / (2 * sigma**2 * -dt)).mean()))
    return np.array(log_probs)


def distance(plain, result, source=None):
    return np.abs(recomputed(plain, result, source) - result.trajectory.log_probs).max()


def _guided(plain, request, seen, latent, time):
    def velocity(context):
        return plain.velocity(context, latent, request["height"] // 16, time)

    prompt = plain.text(request["text_input"])
    full, without_text = velocity([*seen, prompt]), velocity(seen)
    guided = without_text + request["cfg_text_scale"] * (full - without_text)
    if not seen:
        return guided * (full.norm() / guided.norm()).clamp(max=1)
    guided = guided * (full.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)).clamp(max=1)
    without_image = velocity([prompt])
    return without_image + request["cfg_img_scale"] * (guided - without_image)
