"""Reads a stored LoRA adapter, and matches its tensors to the weights that they change."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from triton_omni.api.adapters import TRAINED_BESIDE, WEIGHTS_FILE
from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.adapter_configs import WAY_OUT, config_beside, configs_in_header
from triton_omni.bagel.files.adapter_keys import FUSED, Module, find_modules
from triton_omni.bagel.files.adapter_scales import scale_of
from triton_omni.bagel.files.components import stored_name
from triton_omni.bagel.files.other_formats import WEIGHT_SUFFIXES, refuse_other_formats, weights_in
from triton_omni.bagel.files.tensor_contents import first_difference
from triton_omni.bagel.files.weight_files import LOCAL_FILES, Files, StoredTensor, read_chunks, read_tensor

if TYPE_CHECKING:
    from torch import Tensor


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
        _refuse_other_trained_weights(self.file, files)
        self.tensors, self._weights = files.header(self.file), weights
        self._own_configs = configs_in_header(self.file, files.metadata(self.file))
        self._config_beside = config_beside(self.file, files)
        # Some trainers save the whole wrapped model.
        wrapped = any(".base_layer." in name for name in self.tensors)
        self.base_tensors = self._find_the_base(files) if wrapped else set()
        self.factors: dict[str, Factors] = {}  # by the weight's name in the checkpoint
        own = [tensor for name, tensor in self.tensors.items() if name not in self.base_tensors]
        for module in find_modules(own, weights):
            for weight, factors in self._bind(module):
                if (other := self.factors.setdefault(weight, factors)) is not factors:
                    raise SetupError(
                        f"{self.file}: both {other.a} and {factors.a} change {weight}; keep one adapter"
                    )
        if not self.factors:
            raise SetupError(f"{self.file} is not a LoRA adapter: it has no lora_A.weight")

    def read(self, factors: Factors) -> tuple["Tensor", "Tensor"]:
        """Return the matrices A and B in float32."""
        rows = slice(factors.rows.start, factors.rows.stop)
        a = read_tensor(self.tensors[factors.a]).float()
        b = read_tensor(self.tensors[factors.b], rows).float()
        if not (a.isfinite().all() and b.isfinite().all()):
            raise SetupError(f"{self.file}: {factors.a} or its lora_B holds numbers that are not finite")
        return a, b

    @property
    def factor_tensors(self) -> dict[str, StoredTensor]:
        return {name: self.tensors[name] for each in self.factors.values() for name in (each.a, each.b)}

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.factor_tensors.values())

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

    def _find_the_base(self, files: Files) -> set[str]:
        """Find the base model's tensors in the file. They are ignored, so they must equal the served ones."""
        named = {name: stored_name(name.replace(".base_layer.", "."), self._weights) for name in self.tensors}
        served = {name: self._weights[weight] for name, weight in named.items() if weight}
        if name := first_difference(
            {name: self.tensors[name] for name in served}, served, remember=files.are_lasting
        ):
            raise SetupError(
                f"{self.file} holds the model that it was trained on, whose {named[name]} is not that of "
                f"{served[name].file}; {WAY_OUT}, or keep only its lora_A and lora_B tensors"
            )
        return set(served)

    def _bind(self, module: Module) -> Iterator[tuple[str, Factors]]:
        """Yield each weight that `module` changes. The parts of a fused projection share A, and split B."""
        fused = next((name for name in FUSED if name in module.name), None)
        parts = [module.name.replace(fused, part) for part in FUSED[fused]] if fused else [module.name]
        names = [name for part in parts if (name := stored_name(f"{part}.weight", self._weights))]
        shapes = [self._weights[name].shape for name in names]
        if len(names) < len(parts) or any(len(shape) != 2 for shape in shapes):
            raise SetupError(
                f"{self.file}: {module.a.key} binds to nothing: the model has no such projection"
            )
        found = [list(module.a.shape), list(module.b.shape)]
        expected = [[module.rank, shapes[0][1]], [sum(shape[0] for shape in shapes), module.rank]]
        if found != expected:
            raise SetupError(
                f"{self.file}: {module.name} has factors of shapes {found}, not {expected}; "
                "is it for a model of another size?"
            )
        start, scale = 0, scale_of(module, self._own_configs, self._config_beside)
        for name, (rows, _) in zip(names, shapes, strict=True):
            yield name, Factors(module.a.key, module.b.key, range(start, start + rows), scale)
            start += rows


def _refuse_other_trained_weights(file: Path, files: Files) -> None:
    for pattern in TRAINED_BESIDE:
        if others := set(weights_in(file.parent, files, pattern, WEIGHT_SUFFIXES)) - {file}:
            raise SetupError(
                f"{min(others)} would not be read. If it was trained along with {file.name}, {WAY_OUT}; "
                "if not, give the adapter a folder of its own"
            )


def _weights_file(path: Path, files: Files) -> Path:
    refuse_other_formats(path, files)
    if not path.is_dir():
        if path.suffix != ".safetensors":
            raise SetupError(f"adapter {path} is neither a folder nor a .safetensors file")
        return path
    present = files.safetensors_in(path)
    if WEIGHTS_FILE in present or len(present) == 1:
        return path / (WEIGHTS_FILE if WEIGHTS_FILE in present else present.pop())
    if inner := sorted(files.glob(path, f"*/{WEIGHTS_FILE}")):
        raise SetupError(f"{path} has no {WEIGHTS_FILE}; give a folder inside it, such as {inner[0].parent}")
    raise SetupError(f"{path} has no {WEIGHTS_FILE}" + ("; give one of its files" if present else ""))
