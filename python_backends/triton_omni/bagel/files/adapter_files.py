"""Reads a stored LoRA adapter, and matches its tensors to the weights that they change."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from triton_omni.api.errors import SetupError, quote
from triton_omni.bagel.files.components import stored_name
from triton_omni.bagel.files.tensor_contents import differ_only_by_a_cast, hash_tensors
from triton_omni.bagel.files.weight_files import (
    FLOAT_TYPES,
    LOCAL_FILES,
    Files,
    StoredTensor,
    downloaded,
    read_chunks,
    read_tensor,
)
from triton_omni.bagel.spec.config import read_json

if TYPE_CHECKING:
    from torch import Tensor

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

# In a state dict, the adapter's name stands before `.weight`. PEFT leaves it out when it saves a file.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.[^.]+)?\.weight")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# With any of these, PEFT computes something other than the weight plus a multiple of B·A.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_WAY_OUT = "merge it with PEFT's merge_and_unload, and give the result with --model"


@dataclass(frozen=True)
class Factors:
    """The update of one weight, `scale * b[rows] @ a`. `a` and `b` are the names of stored tensors."""

    a: str
    b: str
    rows: range
    scale: float


class StoredAdapter:
    def __init__(self, path: Path, weights: Mapping[str, StoredTensor], files: Files = LOCAL_FILES) -> None:
        """`path` is a PEFT folder or a file. Every tensor in it must belong to one of `weights`."""
        self.file = _weights_file(path, files)
        self.tensors, self._weights = files.header(self.file), weights
        config_file = self.file.with_name(CONFIG_FILE)
        has_config = config_file.is_symlink() or config_file.exists()
        self._config = read_json(downloaded(config_file)) if has_config else {}
        _refuse_variants(config_file, self._config)
        # Some trainers save the whole wrapped model.
        wrapped = any(".base_layer." in name for name in self.tensors)
        self.base_tensors = self._find_the_base() if wrapped else set()
        self.factors: dict[str, Factors] = {}  # by the weight's name in the checkpoint
        for module, a, b in list(self._pairs()):
            for weight, factors in self._bind(module, a, b):
                if (other := self.factors.setdefault(weight, factors)) is not factors:
                    raise SetupError(f"{self.file}: both {other.a} and {a} change {weight}; keep one adapter")
        if not self.factors:
            raise SetupError(f"{self.file} is not a LoRA adapter: it has no lora_A.weight")

    def read(self, factors: Factors) -> tuple["Tensor", "Tensor"]:
        """Return the matrices A and B in float32."""
        rows = slice(factors.rows.start, factors.rows.stop)
        a = read_tensor(self.tensors[factors.a], factors.a).float()
        b = read_tensor(self.tensors[factors.b], factors.b, rows).float()
        if not (a.isfinite().all() and b.isfinite().all()):
            raise SetupError(f"{self.file}: {factors.a} or its lora_B holds numbers that are not finite")
        return a, b

    @cached_property
    def digest(self) -> str:
        """A hash of the adapter's numbers and scales. The spelling of the file's keys does not affect it."""
        digest = xxhash.xxh3_64()
        for weight, factors in sorted(self.factors.items()):
            digest.update(f"{weight} {factors.rows} {factors.scale!r}".encode())
            for tensor in self.tensors[factors.a], self.tensors[factors.b]:
                digest.update(f"{tensor.dtype} {tensor.shape}".encode())
                for chunk in read_chunks(tensor):
                    digest.update(chunk)
        return digest.hexdigest()

    def _find_the_base(self) -> set[str]:
        """Find the base model's tensors in the file. They are ignored, so they must equal the served ones."""
        named = {name: stored_name(name.replace(".base_layer.", "."), self._weights) for name in self.tensors}
        weights = {name: weight for name, weight in sorted(named.items()) if weight}
        if not all(each.is_here for each in (*self.tensors.values(), *self._weights.values())):
            return set(weights)  # they are compared when the adapter is opened again, after the download
        ours = hash_tensors({name: self.tensors[name] for name in weights})
        served = hash_tensors({weight: self._weights[weight] for weight in weights.values()})
        for name, weight in weights.items():
            stored = self._weights[weight]
            if ours[name] != served[weight] and not differ_only_by_a_cast(self.tensors[name], stored):
                raise SetupError(
                    f"{self.file} holds the model that it was trained on, whose {weight} is not that of "
                    f"{stored.file}; {_WAY_OUT}, or keep only its lora_A and lora_B tensors"
                )
        return set(weights)

    def _pairs(self) -> Iterator[tuple[str, str, str]]:
        for name in sorted(self.tensors.keys() - self.base_tensors):
            if not (match := _FACTOR.fullmatch(name)):
                raise SetupError(
                    f"{self.file}: {name} binds to nothing, as it is no lora_A.weight or lora_B.weight; "
                    f"if this is another kind of adapter, {_WAY_OUT}"
                )
            a, b = (name[: match.start("side")] + side + name[match.end("side") :] for side in "AB")
            if missing := {a, b} - self.tensors.keys():
                raise SetupError(f"{self.file} has {name}, but no {missing.pop()}")
            if (dtype := self.tensors[name].dtype) not in FLOAT_TYPES:
                raise SetupError(f"{self.file}: {name} is {dtype}, not one of {', '.join(FLOAT_TYPES)}")
            if name == a:
                yield match["module"], a, b

    def _bind(self, module: str, a: str, b: str) -> Iterator[tuple[str, Factors]]:
        """Yield each weight that `module` changes. The parts of a fused projection share A, and split B."""
        fused = next((name for name in _FUSED if name in module), None)
        parts = [module.replace(fused, part) for part in _FUSED[fused]] if fused else [module]
        names = [name for part in parts if (name := stored_name(f"{part}.weight", self._weights))]
        shapes = [self._weights[name].shape for name in names]
        if len(names) < len(parts) or any(len(shape) != 2 for shape in shapes):
            raise SetupError(f"{self.file}: {a} binds to nothing: the model has no such projection")
        found = [list(self.tensors[name].shape) for name in (a, b)]
        rank = max([*found[0][:1], 1])
        expected = [[rank, shapes[0][1]], [sum(shape[0] for shape in shapes), rank]]
        if found != expected:
            raise SetupError(
                f"{self.file}: {module} has factors of shapes {found}, not {expected}; "
                "is it for a model of another size?"
            )
        start, scale = 0, self._scale(module, rank)
        for name, (rows, _) in zip(names, shapes, strict=True):
            yield name, Factors(a, b, range(start, start + rows), scale)
            start += rows

    def _scale(self, module: str, rank: int) -> float:
        config, path = self._config, self.file.with_name(CONFIG_FILE)
        module = module.split("base_model.model.", 1)[-1]  # torch.compile and DDP put more in front
        try:
            alpha = _for_module(config, "lora_alpha", "alpha_pattern", module)
            declared = _for_module(config, "r", "rank_pattern", module)
        except (re.error, AttributeError):
            raise SetupError(f"{path}: alpha_pattern and rank_pattern must map patterns to numbers") from None
        if alpha is None:
            raise SetupError(
                f"{self.file} does not say how strong it is; write the trainer's alpha into {path}, "
                'as in {"lora_alpha": 128}'
            )
        if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not math.isfinite(alpha):
            raise SetupError(f"{path}: lora_alpha must be a number, got {quote(alpha)}")
        if declared not in (None, rank):
            raise SetupError(f"{path} gives {module} rank {quote(declared)}, but its tensors have {rank}")
        if (stabilised := config.get("use_rslora")) not in (None, True, False):
            raise SetupError(f"{path}: use_rslora must be true or false, got {quote(stabilised)}")
        return alpha / (math.sqrt(rank) if stabilised else rank)


def _weights_file(path: Path, files: Files) -> Path:
    if not path.is_dir():
        if path.suffix != ".safetensors":
            raise SetupError(f"adapter {path} is neither a folder nor a .safetensors file")
        return path
    present = files.safetensors_in(path)
    if WEIGHTS_FILE in present or len(present) == 1:
        return path / (WEIGHTS_FILE if WEIGHTS_FILE in present else present.pop())
    if inner := sorted(files.glob(path, f"*/{WEIGHTS_FILE}")):
        raise SetupError(f"{path} has no {WEIGHTS_FILE}; give a folder inside it, such as {inner[0].parent}")
    if files.glob(path, "adapter_model.bin"):
        raise SetupError(f"{path} has only a pickle, which is not read; save it with safe_serialization=True")
    raise SetupError(f"{path} has no {WEIGHTS_FILE}" + ("; give one of its files" if present else ""))


def _refuse_variants(path: Path, config: Mapping[str, Any]) -> None:
    unusual = [key for key in _VARIANTS if config.get(key)]
    unusual += [
        key for key, usual in (("peft_type", "LORA"), ("bias", "none")) if config.get(key, usual) != usual
    ]
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        unusual.append("init_lora_weights")
    if unusual:
        key = unusual[0]
        raise SetupError(f"{path}: {key} is {quote(config[key])}, which is not plain LoRA; {_WAY_OUT}")


def _for_module(config: Mapping[str, Any], key: str, patterns: str, module: str) -> object:
    """As in PEFT, the first pattern that matches the end of the module's name overrides `key`."""
    for pattern, value in (config.get(patterns) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return config.get(key)
