"""Groups an adapter's tensors by the module that they change, however the trainer spelled their keys."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn

from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.adapter_configs import WAY_OUT
from triton_omni.bagel.files.components import WRAPPERS, is_no_weight, unwrapped
from triton_omni.bagel.files.weight_files import FLOAT_TYPES, StoredTensor

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}

# In a state dict, the adapter's name stands before `.weight`. PEFT leaves it out when it saves a file.
_FACTOR = re.compile(r"(?P<module>.+)[._]lora(_linear_layer)?[._](?P<side>A|B|down|up)((\.[^.]+)?\.weight)?")
_ALPHA = re.compile(r"(?P<module>.+)\.(lora_)?alpha")
_PARTNER = {"A": "B", "B": "A", "down": "up", "up": "down"}
_KOHYA_PREFIX = re.compile(r"^(lora_(unet|transformer|te\d?)|lycoris)_")
_VARIANTS = {
    "DoRA": r"dora_|lora_magnitude_vector",
    "LoHa": r"\.hada_",
    "LoKr": r"\.lokr_",
    "OFT": r"\.b?oft_",
    "a Tucker decomposition": r"\.lora_mid\.",
    "a whole weight's difference": r"\.diff(_b)?$",
}


class Module(NamedTuple):
    name: str  # with dots
    a: StoredTensor
    b: StoredTensor
    alpha: StoredTensor | None

    @property
    def rank(self) -> int:
        return max((*self.a.shape[:1], 1))


def find_modules(tensors: Iterable[StoredTensor], weights: Iterable[str]) -> Iterator[Module]:
    """Every tensor must be a factor, an alpha or no weight. `weights` are the model's names."""
    factors: dict[str, StoredTensor] = {}
    alphas: dict[str, StoredTensor] = {}  # by module
    for tensor in sorted((each for each in tensors if not is_no_weight(each.key)), key=lambda each: each.key):
        name = unwrapped(tensor.key)
        if alpha := _ALPHA.fullmatch(name):
            other = alphas.setdefault(alpha["module"], tensor)
        else:
            other = factors.setdefault(name, tensor) if _FACTOR.fullmatch(name) else _refuse(tensor)
        if other is not tensor:
            raise SetupError(f"{tensor.file}: both {other.key} and {tensor.key} are one tensor; keep one")
    matches = [match for name in factors if (match := _FACTOR.fullmatch(name))]
    for module in sorted(alphas.keys() - {match["module"] for match in matches}):
        raise SetupError(
            f"{alphas[module].file}: {alphas[module].key} binds to nothing, as it has no factors"
        )
    words = _words_of(weights)
    for match in matches:
        tensor, module, side = factors[match.string], match["module"], match["side"]
        partner = match.string[: match.start("side")] + _PARTNER[side] + match.string[match.end("side") :]
        if partner not in factors:
            raise SetupError(f"{tensor.file} has {tensor.key}, but no {partner}")
        if tensor.dtype not in FLOAT_TYPES:
            raise SetupError(
                f"{tensor.file}: {tensor.key} is {tensor.dtype}, not one of {', '.join(FLOAT_TYPES)}"
            )
        if side in ("A", "down"):
            dotted = module if "." in module else ".".join(words.findall(_KOHYA_PREFIX.sub("", module)))
            yield Module(unwrapped(dotted), tensor, factors[partner], alphas.get(module))


def _words_of(weights: Iterable[str]) -> re.Pattern[str]:
    """kohya writes underscores for dots, so only the model's own words tell where the dots were."""
    words = {word for name in weights for word in name.split(".")} | {*FUSED, "qkv_proj_moe_gen", *WRAPPERS}
    longest_first = sorted(words, key=len, reverse=True)
    return re.compile(rf"(?:{'|'.join(map(re.escape, longest_first))})(?![^_])|[^_]+")


def _refuse(tensor: StoredTensor) -> NoReturn:
    kind = next((name for name, pattern in _VARIANTS.items() if re.search(pattern, tensor.key)), None)
    reason = f"belongs to {kind}, not to plain LoRA;" if kind else "is no factor or alpha of a LoRA;"
    raise SetupError(f"{tensor.file}: {tensor.key} binds to nothing, as it {reason} {WAY_OUT}")
