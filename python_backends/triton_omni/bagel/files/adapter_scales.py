"""Finds the multiple of B·A that a module adds. Everything that states it must agree."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from triton_omni.api.adapters import CONFIG_FILE, WEIGHTS_FILE
from triton_omni.api.errors import SetupError, quote
from triton_omni.bagel.files.adapter_configs import Config
from triton_omni.bagel.files.adapter_keys import Module
from triton_omni.bagel.files.components import unwrapped
from triton_omni.bagel.files.tensor_contents import read_number
from triton_omni.bagel.files.weight_files import StoredTensor

# Trainers mean either alpha over rank by these, or a further factor.
_OTHER_SCALE = re.compile(r"(lora_|network_)?(scale|scaling|multiplier|strength)")
_BFLOAT16_ROUNDING = 2**-8  # kohya casts the alphas along with the factors


class _Claim(NamedTuple):
    origin: str
    alpha: float | None
    stabilised: bool = False


def scale_of(module: Module, in_header: Sequence[Config], beside: Config | None) -> float:
    """The result is NaN while the module's alpha is a tensor that has not been downloaded."""
    file, rank = module.a.file, module.rank
    configs = _configs_for(module, in_header, beside)
    claims = [claim for config in configs if (claim := _claim_of(config, module))]
    if module.alpha:
        if not module.alpha.is_here:
            return math.nan
        claims.append(_Claim(f"{module.alpha.key} in {file}", _read_alpha(module.alpha)))
    alpha = next((claim.alpha for claim in claims if claim.alpha is not None), None)
    if alpha is None:
        config = file.with_name(CONFIG_FILE)
        is_taken = not beside and config.exists()
        place = f"{config} is another adapter's, so give this file a folder of its own, and " * is_taken
        raise SetupError(
            f"{file} does not say how strong it is; {place}write the trainer's alpha into "
            f'{CONFIG_FILE if is_taken else config}, as in {{"lora_alpha": 128}}. '
            f"If the trainer has no alpha, write the rank, {rank}"
        )
    scale, *others = (
        (alpha if claim.alpha is None else claim.alpha) / (math.sqrt(rank) if claim.stabilised else rank)
        for claim in claims
    )
    is_rounded = module.alpha is not None and module.alpha.dtype in ("BF16", "F16")
    for claim, other in zip(claims[1:], others, strict=True):
        if not math.isclose(scale, other, rel_tol=_BFLOAT16_ROUNDING if is_rounded else 1e-6):
            raise SetupError(
                f"{claims[0].origin} gives {module.name} the scale {scale:g}, but {claim.origin} gives it "
                f"{other:g}; remove or correct the one that is wrong"
            )
    for each in configs:
        for key in filter(_OTHER_SCALE.fullmatch, each.values):
            if each.values[key] not in (None, 1, scale):
                raise SetupError(
                    f"{each.origin}: {key} is {quote(each.values[key])}, but alpha and rank give {scale:g}; "
                    f"put the whole strength into the alpha, and remove {key}"
                )
    return scale


def _configs_for(module: Module, in_header: Sequence[Config], beside: Config | None) -> list[Config]:
    if any(each.prefix and module.name.startswith(each.prefix) for each in in_header):
        in_header = [each for each in in_header if module.name.startswith(each.prefix)]
    if beside and module.a.file.name != WEIGHTS_FILE and not _is_targeted(module, beside):
        raise SetupError(
            f"{beside.origin} is another adapter's, as its target_modules lack {module.name}; "
            f"give {module.a.file} a folder of its own"
        )
    # PEFT's config is its file's own, so the header need not repeat all of it.
    shared = beside.values if beside and module.a.file.name == WEIGHTS_FILE else {}
    own = [
        each._replace(values=shared | each.values) if each.writer == "peft" else each for each in in_header
    ]
    return [beside, *own] if beside else own


def _is_targeted(module: Module, config: Config) -> bool:
    """A pattern depends on the trainer's prefixes, which the file may not have, so only a list can tell."""
    targets = config.values.get("target_modules")
    if not (targets and isinstance(targets, list)) or "all-linear" in targets:
        return True
    endings = (".".join(unwrapped(str(target)).split(".")[-2:]) for target in targets)
    return any(f".{module.name}".endswith(f".{each}") or each.endswith(f".{module.name}") for each in endings)


def _read_alpha(tensor: StoredTensor) -> float:
    alpha = read_number(tensor)
    if not (math.isfinite(alpha) and alpha):  # kohya takes 0 for the rank, and ComfyUI for no effect
        raise SetupError(f"{tensor.file}: {tensor.key} must be one finite number other than 0")
    return alpha


def _claim_of(config: Config, module: Module) -> _Claim | None:
    origin, values = config.origin, config.values
    if config.writer == "ai-toolkit":  # it saves no alpha only if that is the rank
        return None if module.alpha else _Claim(origin, module.rank)
    if (stabilised := values.get("use_rslora")) not in (None, True, False):
        raise SetupError(f"{origin}: use_rslora must be true or false, got {quote(stabilised)}")
    try:
        alpha = _for_module(config, "lora_alpha", "alpha_pattern", module)
        rank = _for_module(config, "r", "rank_pattern", module)
    except (re.error, AttributeError, OverflowError):
        raise SetupError(f"{origin}: alpha_pattern and rank_pattern must map patterns to numbers") from None
    if config.writer == "kohya":
        # These are the trainer's defaults. A block may have its own, and resizing changes only the tensors.
        by_block = any(re.search("(block|reg)_alphas", key) for key in values)
        # musubi-tuner's converter multiplies the scale into the factors, but keeps the header.
        converted = (
            re.fullmatch(r"(diffusion_model|transformer)\..*\.lora_A\.weight", module.a.key)
            and alpha != module.rank
        )
        if (module.alpha and not stabilised) or (not module.alpha and (by_block or converted)):
            return None
        alpha, rank = module.rank if alpha == 0 else alpha, None if module.alpha else rank
    if rank not in (None, module.rank):
        raise SetupError(
            f"{origin} gives {module.name} rank {quote(rank)}, but its tensors have {module.rank}"
        )
    if alpha is None:
        return _Claim(origin, None, True) if stabilised else None
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not abs(alpha) < 1e300:
        raise SetupError(f"{origin}: lora_alpha must be a number, got {quote(alpha)}")
    if (
        alpha == 0 == values.get("lora_alpha")
    ):  # verl's merger has written 0 for an alpha that it did not know
        raise SetupError(f"{origin}: lora_alpha is 0, which would change nothing; write the trainer's alpha")
    return _Claim(origin, alpha, bool(stabilised))


def _for_module(config: Config, key: str, patterns: str, module: Module) -> object:
    """As in PEFT, the first pattern that matches the end of the module's name overrides `key`."""
    as_saved = module.a.key.rpartition(".lora_")[0].split("base_model.model.", 1)[-1]
    names = [
        name.removeprefix(config.prefix) for name in (as_saved, unwrapped(as_saved), module.name) if name
    ]
    for pattern, value in (config.values.get(patterns) or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
            return value
    return config.values.get(key)
