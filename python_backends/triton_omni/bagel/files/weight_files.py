"""Finds the files that hold a model's weights, and reads their headers and tensors."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from triton_omni.api.errors import SetupError
from triton_omni.bagel.spec.config import read_json

if TYPE_CHECKING:
    from torch import Tensor

VAE_FILE = "ae.safetensors"
EMA_FILE = "ema.safetensors"
TOKENIZER_FOLDER = "tokenizer"  # as diffusers lays a model out
FLOAT_TYPES = ("F32", "BF16", "F16", "F8_E4M3", "F8_E5M2")

_SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")
_LFS_POINTER = b"version https://git-lfs."
_CHUNK_BYTES = 1 << 20


class Stamp(NamedTuple):
    """A file's size and times. Any write to the file changes them."""

    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @contextmanager
    def held_by(self, file: Path) -> Iterator[None]:
        """Raise if `file` has changed by the end of the block, so that a model never mixes two versions."""
        try:
            yield
            if self == Stamp.of(file.stat()):
                return
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read {file} any more: {error}") from None
        raise SetupError(
            f"{file} changed while it was being read, if only in its owner or mode; "
            "start again once it is complete"
        )


NOT_DOWNLOADED = Stamp(-1, 0, 0)


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    stamp: Stamp  # of the file, when its header was read
    dtype: str
    shape: tuple[int, ...]
    offsets: range  # of its bytes in the file
    key: str = ""  # its name in the file

    @property
    def is_here(self) -> bool:
        return self.stamp != NOT_DOWNLOADED


class Files:
    """The files on this machine. `HubFiles` extends this, so the same code chooses among the Hub's files."""

    are_lasting = True  # so their hashes are worth remembering

    def glob(self, folder: Path, pattern: str) -> set[Path]:
        return set(folder.glob(pattern))

    def header(self, path: Path) -> dict[str, StoredTensor]:
        try:
            # The library checks the header against the file's length, but does not tell the offsets.
            with downloaded(path).open("rb") as file, safe_open(path, framework="numpy"):
                stamp = Stamp.of(os.fstat(file.fileno()))
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror or error}") from None
        except SafetensorError as error:
            if zipfile.is_zipfile(path):
                raise SetupError(f"{path} is a PyTorch pickle under another name; rename it to .pt") from None
            raise SetupError(f"cannot read {path} ({error}); is it only partly downloaded?") from None
        header.pop("__metadata__", None)
        return {
            name: StoredTensor(
                path,
                stamp,
                entry["dtype"],
                tuple(entry["shape"]),
                range(*(start + at for at in entry["data_offsets"])),
                name,
            )
            for name, entry in header.items()
        }

    def keys(self, path: Path) -> set[str]:
        """Return the keys of a file that is not going to be read."""
        return set(self.header(path))

    def metadata(self, path: Path) -> dict[str, str]:
        """Return the text that a trainer put into a header. Call `header` first, which reports faults."""
        with safe_open(path, framework="numpy") as file:
            return file.metadata() or {}

    def safetensors_in(self, folder: Path) -> set[str]:
        return {file.name for file in self.glob(folder, "[!.]*.safetensors")}


LOCAL_FILES = Files()


def transformer_files(model: Path, files: Files) -> list[Path]:
    """Return the files that hold all weights but the VAE's. `model` is a folder, or that one file."""
    if not model.is_dir():
        if _SHARD.fullmatch(model.name) and not re.search(r"-of-0*1\.", model.name):
            raise SetupError(f"{model} is one shard of several; give the folder that holds them")
        return [model]
    present = files.safetensors_in(model) - {VAE_FILE}
    if not present:
        steps = sorted(files.glob(model, f"*/{EMA_FILE}") or files.glob(model, "*/model*.safetensors"))
        advice = f"; give a folder inside it, such as {steps[-1].parent}" if steps else ""
        raise SetupError(f"{model} has no {EMA_FILE}, nor any other transformer weights{advice}")
    return [model / name for name in sorted({EMA_FILE} & present or _indexed(model, present) or present)]


def _indexed(folder: Path, present: set[str]) -> set[str]:
    for index in sorted(folder.glob("[!.]*.safetensors.index.json")):
        weight_map = read_json(downloaded(index)).get("weight_map")
        if not isinstance(weight_map, dict):
            raise SetupError(f"{index} has no weight_map")
        shards = {str(name) for name in weight_map.values()} - {VAE_FILE}
        if not shards & present:
            continue  # fine-tunes often keep the index of the checkpoint that they came from
        if missing := shards - present:
            raise SetupError(f"{index} lists files that are missing: {', '.join(sorted(missing))}")
        return shards
    return set()


def downloaded(path: Path) -> Path:
    """Return `path`, unless it is a dangling link or a Git LFS pointer. Its reader reports other faults."""
    if path.is_symlink() and not path.exists():
        raise SetupError(
            f"{path} is a dangling link to {path.readlink()}; a Hugging Face snapshot needs the blobs "
            "folder of its cache, so mount the whole cache or copy with cp -L"
        )
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError:
        return path
    if start == _LFS_POINTER:
        raise SetupError(f"{path} is a Git LFS pointer, not the file; run git lfs install and git lfs pull")
    return path


def read_chunks(tensor: StoredTensor, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
    with tensor.stamp.held_by(tensor.file), tensor.file.open("rb") as file:
        file.seek(tensor.offsets.start)
        for offset in tensor.offsets[::size]:
            yield file.read(min(size, tensor.offsets.stop - offset))


def read_tensor(stored: StoredTensor, rows: slice | None = None) -> "Tensor":
    """Read a tensor. FP8 is widened to bfloat16, which is exact, as PyTorch has few operators for FP8."""
    with stored.stamp.held_by(stored.file), safe_open(stored.file, framework="pt") as file:
        tensor: Tensor = file.get_tensor(stored.key) if rows is None else file.get_slice(stored.key)[rows]
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor
