"""A training loop that gives the same weights however often it is interrupted."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean

import torch
from torch import Tensor, nn

from build_scripts.demo_training.muon import Muon

_log = logging.getLogger(__name__)

_WARM_UP = 0.02
_DECAY = 0.7
_WEIGHT_DECAY = 0.02
_NARROWEST_FOR_MUON = 32

# This takes the share of the steps that is done and the step's generator. Its named losses are summed.
Losses = Callable[[float, Random], dict[str, Tensor]]


@dataclass(frozen=True)
class Phase:
    name: str
    steps: int
    learning_rate: float
    seed: int
    state_folder: Path
    save_every: int


def train(model: nn.Module, losses: Losses, phase: Phase) -> None:
    """Run the steps that are left. Each is seeded by its number, so no generator needs saving."""
    optimizers = _optimizers(model, phase.learning_rate)
    done = _resume(model, optimizers, phase)
    history: dict[str, list[float]] = defaultdict(list)
    for step in range(done, phase.steps):
        random = Random(f"{phase.seed} {phase.name} {step}")
        torch.manual_seed(random.getrandbits(63))
        named = losses(step / phase.steps, random)
        model.zero_grad()
        torch.stack(list(named.values())).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rate = min((step + 1) / (_WARM_UP * phase.steps), 1, (1 - step / phase.steps) / _DECAY)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * phase.learning_rate
            optimizer.step()
        for name, loss in named.items():
            history[name].append(loss.item())
        if (step + 1) % phase.save_every == 0 or step + 1 == phase.steps:
            _save(model, optimizers, phase, step + 1)
            means = ", ".join(f"{name} {fmean(values):.5f}" for name, values in history.items())
            _log.info("%s %d/%d: %s", phase.name, step + 1, phase.steps, means)
            history.clear()


def _optimizers(model: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    """Use Muon for the hidden matrices, and AdamW for vectors, tables and the layers at either end."""
    matrices = [
        module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
        and min(module.weight.shape[:2]) >= _NARROWEST_FOR_MUON
        and not name.endswith(("lm_head", "conv_out"))
    ]
    taken = set(matrices)
    others = [parameter for parameter in model.parameters() if parameter not in taken]
    return [
        Muon(matrices, rate, _WEIGHT_DECAY),
        torch.optim.AdamW(others, rate, betas=(0.9, 0.98), weight_decay=0, fused=True),
    ]


def _state_file(phase: Phase) -> Path:
    # A run with other settings must not continue from this one.
    return phase.state_folder / f"{phase.name}-seed{phase.seed}-{phase.steps}steps.pt"


def _resume(model: nn.Module, optimizers: list[torch.optim.Optimizer], phase: Phase) -> int:
    if not _state_file(phase).exists():
        return 0
    state = torch.load(_state_file(phase))
    model.load_state_dict(state["model"])
    for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
        optimizer.load_state_dict(saved)
    _log.info("%s resumes after step %d", phase.name, state["done"])
    return int(state["done"])


def _save(model: nn.Module, optimizers: list[torch.optim.Optimizer], phase: Phase, done: int) -> None:
    phase.state_folder.mkdir(parents=True, exist_ok=True)
    partial = _state_file(phase).with_suffix(".partial")
    saved = [optimizer.state_dict() for optimizer in optimizers]
    torch.save({"model": model.state_dict(), "optimizers": saved, "done": done}, partial)
    partial.replace(_state_file(phase))
