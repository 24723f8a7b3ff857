"""Which tensors a checkpoint folder holds, and where. Opening one reads only headers."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash
from safetensors import SafetensorError, safe_open

from triton_omni.bagel.config import read_config, read_json
from triton_omni.errors import SetupError

if TYPE_CHECKING:
    from torch import Tensor

_VAE_FILE = "ae.safetensors"
_SAMPLES, _SAMPLE_BYTES = 16, 4096


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offsets: range  # of its bytes in the file


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "llm_config.json").is_file():
            raise SetupError(f"{folder} is not a BAGEL checkpoint: it has no llm_config.json")
        self.tensors: dict[str, StoredTensor] = {}
        for file in _weight_files(folder):
            for name, tensor in _read_header(file).items():
                if name in self.tensors:
                    other = self.tensors[name].file.name
                    raise SetupError(f"{folder}: both {other} and {file.name} hold {name}; keep one")
                self.tensors[name] = tensor
        self.config = read_config(folder, {name: tensor.shape for name, tensor in self.tensors.items()})

    def read(self, name: str, rows: slice | None = None) -> "Tensor":
        """A tensor or some of its `rows`, as stored."""
        with safe_open(self.tensors[name].file, framework="pt") as file:
            tensor: Tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
        return tensor

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the sizes and of 64 KB from across each tensor: reading 29 GB would slow each start."""
        digest = xxhash.xxh3_64(repr(self.config).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            with tensor.file.open("rb", buffering=0) as file:
                for offset in tensor.offsets[:: max(_SAMPLE_BYTES, len(tensor.offsets) // _SAMPLES)]:
                    size = min(_SAMPLE_BYTES, tensor.offsets.stop - offset)
                    digest.update(os.pread(file.fileno(), size, offset))
        return digest.hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    present = {file.name for file in folder.glob("[!.]*.safetensors")}
    if not present - {_VAE_FILE}:
        raise SetupError(f"{folder} has no ema.safetensors, nor any other transformer weights")
    chosen = {"ema.safetensors"} & present or _indexed_shards(folder, present) or present
    files = [folder / name for name in sorted(chosen | {_VAE_FILE} & present)]
    if _VAE_FILE not in present and not any("decoder.conv_in.weight" in _read_header(f) for f in files):
        raise SetupError(f"{folder} has no {_VAE_FILE}")
    return files


def _indexed_shards(folder: Path, present: set[str]) -> set[str]:
    for index in sorted(folder.glob("[!.]*.safetensors.index.json")):
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise SetupError(f"{index} has no weight_map")
        shards = {str(name) for name in weight_map.values()} - {_VAE_FILE}
        if not shards & present:
            continue  # fine-tunes often keep the index of the checkpoint that they came from
        if missing := shards - present:
            raise SetupError(f"{index} lists files that are missing: {', '.join(sorted(missing))}")
        return shards
    return set()


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        # The library checks the header against the file's length, but does not tell the offsets.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read {path} ({error}); is it only partly downloaded?") from None
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            path, entry["dtype"], tuple(entry["shape"]), range(*(start + at for at in entry["data_offsets"]))
        )
        for name, entry in header.items()
    }
