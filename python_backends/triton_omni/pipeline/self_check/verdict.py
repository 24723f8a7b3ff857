"""Compares the two stages' findings, and reports the first difference that is too large."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from triton_omni.api.errors import SetupError
from triton_omni.pipeline.self_check.probe import Findings
from triton_omni.settings import Settings

# These are relative errors. bfloat16 reaches 0.03 in 28 layers, while keys one position off give 0.2.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.1}
# Quantising enlarges differences in rounding, to 0.03 in int8 and 0.08 in fp8.
_QUANTISED_TOLERANCES = {"int8": 0.1, "fp8": 0.15}
# A trained model's values differ by 0.2 in fp8. Keys keep their limit, as only they show a wrong position.
_FP8_VALUES_TOLERANCE = 0.3


class Difference(NamedTuple):
    what: str
    error: float
    of_values: bool = False


def errors(engine: Findings, expert: Findings) -> Iterator[Difference]:
    """Yield each comparison in the order of computation, so that a cause is reported before its effects."""
    against_dit = "differ from the DiT stage's text expert"
    yield from kv_errors(engine["opening"], expert["opening"], f"of a plain prefill {against_dit}")
    yield from kv_errors(engine["sequel"], expert["sequel"], f"after a loaded prefix {against_dit}")
    yield from kv_errors(engine["decoded"], engine["prefilled"], "of decoded tokens differ from a prefill's")
    # Rounding may pick another token than the likeliest, but only one that is nearly as likely.
    logits = expert["logits"]
    for name in ("greedy token", "sampled token"):
        token = int(engine[name])
        chosen = logits[token] if 0 <= token < len(logits) else -torch.inf
        yield Difference(
            f"its {name} {token} trails the text expert's {int(logits.argmax())}",
            float((logits.max() - chosen) / (logits.max() - logits.mean()).clamp(min=1e-12)),
        )


def kv_errors(found: Tensor, expected: Tensor, what: str) -> Iterator[Difference]:
    if found.shape != expected.shape:
        yield Difference(f"the token counts {what} ({found.shape[3]} and {expected.shape[3]})", torch.inf)
        return
    for layer, pair in enumerate(zip(found.float(), expected.float(), strict=True)):
        for part, ours, theirs in zip(("keys", "values"), *pair, strict=True):
            yield Difference(f"layer {layer}'s {part} {what}", relative_error(ours, theirs), part == "values")


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))


def judge(engine: Findings, expert: Findings, settings: Settings) -> float:
    return largest(errors(engine, expert), settings, lambda reason: failure(reason, settings))


def largest(found: Iterable[Difference], settings: Settings, fail: Callable[[str], SetupError]) -> float:
    """Return the largest error, or raise at the first that is too large."""
    most = 0.0
    for what, error, of_values in found:
        if not error <= (tolerance := _tolerance(settings, of_values)):  # a NaN fails too
            way_out = "if that is only the rounding of these weights, give --no-self-check"
            raise fail(f"{what}: relative error {error:.3g}, allowed {tolerance:g} ({way_out})")
        most = max(most, error)
    return most


def _tolerance(settings: Settings, of_values: bool) -> float:
    if settings.quantize == "fp8" and of_values:
        return _FP8_VALUES_TOLERANCE
    return _QUANTISED_TOLERANCES[settings.quantize] if settings.quantize else TOLERANCES[settings.dtype]


def failure(reason: str, settings: Settings) -> SetupError:
    advice = "use --ar-engine pytorch"
    if settings.ar_engine == "pytorch":
        advice = "--ar-engine pytorch is the fallback already, so check the weights and the devices"
    return SetupError(f"the {settings.ar_engine} AR engine failed its self-check: {reason}; {advice}")
