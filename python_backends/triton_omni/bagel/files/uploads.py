"""An uploaded adapter: how it is checked, and the file in which the server keeps it.

That file is the caller's safetensors, then a manifest in MessagePack, and then the manifest's length. With
the manifest, a stage need not interpret the trainer's keys and config again.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from numpy.typing import NDArray

from triton_omni.api.adapters import CONFIG_FILE, WEIGHTS_FILE, check_upload_size
from triton_omni.api.errors import InvalidArgument, SetupError, StageFailed, quote
from triton_omni.bagel.files.adapter_configs import config_beside, configs_in_header
from triton_omni.bagel.files.adapter_files import Factors, StoredAdapter
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tensor_contents import is_finite
from triton_omni.bagel.files.weight_files import Files
from triton_omni.jobs.messages import CheckedUpload
from triton_omni.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

_LENGTH_BYTES = 8
_LARGEST_SCALE = 1e30  # with `lora_scale`, it must still be a float32
_MOST_CHOICES = 3
_LONGEST_MESSAGE = 600  # a message quotes the file's keys, and must fit a gRPC trailer
_TORCH_TYPES = {
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


class _UploadFiles(Files):
    are_lasting = False


class _Matrix(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class _Manifest(msgspec.Struct):
    matrices: dict[str, _Matrix]
    factors: dict[str, tuple[str, str, int, int, float]]  # `Factors`, with its rows as a start and a stop


@contextmanager
def checked_upload(
    file: bytes | memoryview, config: bytes, checkpoint: Checkpoint, settings: Settings, folder: Path
) -> Iterator[CheckedUpload]:
    """Check an upload as `--lora` would. Its file is in `folder` during the block, which may move it."""
    check_upload_size(len(file), settings.max_adapter_bytes)
    check_upload_size(len(config), settings.max_adapter_bytes)
    with tempfile.TemporaryDirectory(prefix="upload-", dir=folder) as name:
        scratch = Path(name)
        try:
            upload = _write(file, config, checkpoint, settings, scratch)
        except SetupError as error:
            raise InvalidArgument(_without_paths(str(error), checkpoint, scratch)) from None
        except OSError as error:
            raise StageFailed(f"adapters: cannot write to {folder.parent}: {error.strerror}") from None
        yield upload


def _write(
    file: bytes | memoryview, config: bytes, checkpoint: Checkpoint, settings: Settings, scratch: Path
) -> CheckedUpload:
    (path := scratch / WEIGHTS_FILE).write_bytes(file)
    if config:
        (scratch / CONFIG_FILE).write_bytes(config)
    _check_patterns(path, files := _UploadFiles())
    adapter = checkpoint.switchable(path, files)
    _check_numbers(adapter)
    size, digest = max(len(file), adapter.parameters * settings.value_bytes), adapter.digest
    check_upload_size(size, settings.max_adapter_bytes)
    manifest = _Manifest(
        {
            name: _Matrix(each.dtype, each.shape, each.offsets.start, each.offsets.stop)
            for name, each in adapter.factor_tensors.items()
        },
        {weight: (f.a, f.b, f.rows.start, f.rows.stop, f.scale) for weight, f in adapter.factors.items()},
    )
    with path.open("ab") as kept:
        kept.write(kept.write(msgspec.msgpack.encode(manifest)).to_bytes(_LENGTH_BYTES, "little"))
    return CheckedUpload(os.fsencode(path), digest, size)


def _check_patterns(path: Path, files: Files) -> None:
    """Python cannot interrupt a match, so one that backtracks for minutes would freeze the process."""
    files.header(path)
    for config in filter(None, [*configs_in_header(path, files.metadata(path)), config_beside(path, files)]):
        for key in "alpha_pattern", "rank_pattern":
            patterns = config.values.get(key)
            for pattern in map(str, patterns if isinstance(patterns, dict) else ()):
                choices = len(re.findall(r"[*+?{(]", pattern))
                if choices > _MOST_CHOICES or re.search(r"\)[*+{]", pattern):
                    rule = f"may have {_MOST_CHOICES} groups and repetitions in all, and no repeated group"
                    raise SetupError(f"{config.origin}: {key} has {quote(pattern)}, but an upload's {rule}")


def _check_numbers(adapter: StoredAdapter) -> None:
    for name, tensor in adapter.factor_tensors.items():
        if not is_finite(tensor):
            raise SetupError(f"{adapter.file}: {name} holds numbers that are not finite")
    for factors in adapter.factors.values():
        if abs(factors.scale) > _LARGEST_SCALE:
            raise SetupError(f"{adapter.file}: its alpha gives {factors.a} the scale {factors.scale:g}")


def _without_paths(message: str, checkpoint: Checkpoint, scratch: Path) -> str:
    """Word a message for the caller, who sent no files and must not learn the server's paths."""
    message = message.replace(str(scratch / WEIGHTS_FILE), "the adapter")
    message = message.replace(str(scratch / CONFIG_FILE), "config")
    for folder in {scratch, *(tensor.file.parent for tensor in checkpoint.tensors.values())}:
        message = message.replace(f"{folder}/", "")
    return message[:_LONGEST_MESSAGE].encode("unicode_escape").decode()


class UploadedAdapter:
    """A kept file's bytes. It reads as a `StoredAdapter` does."""

    def __init__(self, data: NDArray[np.uint8]) -> None:
        end = len(data) - _LENGTH_BYTES
        start = end - int.from_bytes(data[end:].data, "little")
        manifest = msgspec.msgpack.decode(data[start:end].data, type=_Manifest)
        self._data, self._matrices = data, manifest.matrices
        self.factors = {
            weight: Factors(a, b, range(first, last), scale)
            for weight, (a, b, first, last, scale) in manifest.factors.items()
        }

    def read(self, factors: Factors) -> tuple["Tensor", "Tensor"]:
        """Return the matrices A and B in float32."""
        b = self._matrix(factors.b)[factors.rows.start : factors.rows.stop]
        return self._matrix(factors.a).float(), b.float()

    def _matrix(self, name: str) -> "Tensor":
        import torch  # only a stage has it

        matrix = self._matrices[name]
        aligned = torch.from_numpy(self._data[matrix.start : matrix.stop]).clone()
        return aligned.view(getattr(torch, _TORCH_TYPES[matrix.dtype])).view(matrix.shape)
