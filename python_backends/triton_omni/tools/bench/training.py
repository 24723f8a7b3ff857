"""What a trainer pays: for rollouts instead of plain pictures, and for each new version of its adapter."""

import mmap
import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from triton_omni.client import Client
from triton_omni.tools.bench.models import BAGEL_7B, adapter_parameters, random_adapter
from triton_omni.tools.bench.report import Measurement
from triton_omni.tools.bench.target import PROMPT, BenchTarget, draw, seconds

GROUP, RANK = 16, 64

# Flow-GRPO and verl-omni both train BAGEL with these.
_RECIPE: dict[str, Any] = {
    "num_inference_steps": 15,
    "timestep_shift": 3,
    "cfg_text_scale": 4,
    "cfg_interval": (0, 1),
}
_NOISE: dict[str, Any] = {"noise_level": 1.3, "sde_window": (2, 2)}
_AT_ONCE = 2  # so that one picture is sent while the next is drawn, as in a whole group
_LONGEST_MS = 2**31 - 1  # on a CPU, a call can outlast the default deadline
_NAME = "bench"


def rollouts(target: BenchTarget) -> Iterator[Measurement]:
    """The two kinds take turns in small calls, as a CPU's speed drifts by more than they differ."""
    side = target.side
    with target.serve(target.settings.model_copy(update={"timeout_ms": _LONGEST_MS})) as client:

        def call(**noise: Any) -> None:
            fresh: dict[str, Any] = {"seed": secrets.randbits(31), "cache_salt": secrets.token_hex(8)}
            client.generate_many(PROMPT, n=_AT_ONCE, width=side, height=side, **fresh, **_RECIPE, **noise)

        call(**_NOISE)  # builds the kernels for these shapes
        calls = range(target.repeats * GROUP // _AT_ONCE)
        pairs = [(seconds(partial(call, **_NOISE)), seconds(call)) for _ in calls]
    noisy, plain = (sum(kind) / target.repeats for kind in zip(*pairs, strict=True))
    yield Measurement(f"{GROUP} rollouts of {side}², over {GROUP} plain pictures", noisy, plain, "s")


class _SwapMs(NamedTuple):
    load: float
    first_picture: float
    second_picture: float
    copy: float


def swap(target: BenchTarget) -> Iterator[Measurement]:
    """A model with fewer weights also gets a higher rank, at which its adapter is as large as BAGEL-7B's."""
    a_rank = adapter_parameters(target.config, 1)
    ranks = sorted({RANK, round(adapter_parameters(BAGEL_7B, RANK) / a_rank)})
    room = 2 * ranks[-1] * a_rank * target.settings.value_bytes
    with target.serve(target.settings.model_copy(update={"max_adapter_bytes": room})) as client:
        for rank in ranks:
            # The first round builds the kernels, and makes Triton's buffers grow.
            rounds = [_swap_once(target, client, rank) for _ in range(1 + target.repeats)][1:]
            best = _SwapMs(*map(min, zip(*rounds, strict=True)))
            size = f"{rank * a_rank * torch.bfloat16.itemsize / 1e6:.3g} MB"
            name = f"load_adapter of {size}, rank {rank}, over a copy"
            yield Measurement(name, best.load, best.copy, "ms")
            name = f"The next picture's extra time, over a copy of {size}"
            yield Measurement(name, best.first_picture - best.second_picture, best.copy, "ms")


def _swap_once(target: BenchTarget, client: Client, rank: int) -> _SwapMs:
    """The pictures have one patch and one step, as a larger one's time varies by more than a swap takes."""
    file = random_adapter(target.config, rank, torch.Generator().manual_seed(secrets.randbits(31)))
    picture = partial(draw, client, target.config.latent_stride, 2, lora=_NAME)
    load = partial(client.load_adapter, _NAME, file, {"lora_alpha": rank})
    taken = seconds(load), seconds(picture), seconds(picture), _copy_seconds(file)
    return _SwapMs(*(1000 * each for each in taken))


def _copy_seconds(file: bytes) -> float:
    """Time one copy into new pages, which any swap needs. `malloc` would reuse pages for a small file."""
    with mmap.mmap(-1, len(file), mmap.MAP_PRIVATE) as pages:
        return seconds(partial(pages.write, file))
