"""Chooses a device's kernels at start. None is used before it has agreed with its plain twin there."""

import logging
from dataclasses import replace

import torch

from triton_omni.api.errors import SetupError
from triton_omni.bagel.layers.kernels import PLAIN, Kernels
from triton_omni.bagel.layers.twins import Trial
from triton_omni.bagel.linear import Linear, Unscaled
from triton_omni.bagel.linear.tuning import tune
from triton_omni.bagel.spec.config import TransformerConfig

_log = logging.getLogger(__name__)

_FUSED_BY_DEFAULT = ("cuda",)


def choose_kernels(
    setting: str, config: TransformerConfig, device: torch.device, dtype: torch.dtype, quantize: str | None
) -> Kernels:
    """`setting` is auto, fused or plain."""
    if setting == "plain" or (setting == "auto" and device.type not in _FUSED_BY_DEFAULT):
        return PLAIN

    def give_up(reason: str, instead: str) -> None:
        if setting == "fused":
            raise SetupError(f"kernels is fused, but {reason}")
        _log.warning("%s; %s", reason, instead)

    try:
        from triton_omni.bagel.layers.fused import FUSED, interpreter
    except (ImportError, AttributeError) as error:  # an old wheel lacks some names
        give_up(f"the fused kernels need the triton wheel, 3.6 or later ({error})", "all run plain")
        return PLAIN
    if device.type != "cuda" and not interpreter.INTERPRETED:
        raise SetupError(f"kernels is fused, but {device} runs them only with TRITON_INTERPRET=1")

    kernels, trial = FUSED, trial_for(config, device, dtype, quantize)
    for name in trial.names:
        if fault := _fault(trial, FUSED, name):
            give_up(f"the fused kernel {name} {fault} on {device}", "its plain twin replaces it")
            kernels = replace(kernels, **{name: getattr(PLAIN, name)})
    return PLAIN if all(map(kernels.is_plain, trial.names)) else kernels


@torch.no_grad()
def trial_for(
    config: TransformerConfig, device: torch.device, dtype: torch.dtype, quantize: str | None
) -> Trial:
    """A projection is asked what it takes and gives, as that depends on the device."""
    if quantize is None:
        return Trial(config, device, dtype, None, dtype)
    linear = Linear(64, 64, device="meta", dtype=dtype, bias=False)
    linear.weight = torch.nn.Parameter(ones := torch.ones(64, 64, device=device, dtype=dtype))
    tune(linear, quantize)
    product = linear.product(ones)
    assert isinstance(product, Unscaled)
    return Trial(config, device, dtype, linear.input_format, product.values.dtype)


def _fault(trial: Trial, kernels: Kernels, name: str) -> str | None:
    try:
        comparison = trial.compare(kernels, name)
    except Exception as error:  # compilers and drivers raise all kinds
        last_line = str(error).strip().rpartition("\n")[2]
        return f"failed with {type(error).__name__} ({last_line})"
    if comparison.passed:
        return None
    return f"is {comparison.error:.3g} from its plain twin, where {comparison.tolerance:g} is allowed,"
