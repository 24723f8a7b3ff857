"""A checkpoint: which tensors a model has, and in which files. Opening one reads only the headers."""

import codecs
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

import xxhash

from triton_omni.api.errors import SetupError
from triton_omni.api.version import __version__
from triton_omni.bagel.files.adapter_files import StoredAdapter
from triton_omni.bagel.files.components import COMPONENTS, IMAGE_EXPERT, VAE, component_of
from triton_omni.bagel.files.tensor_contents import hash_tensors
from triton_omni.bagel.files.unsupported import refuse_by_files, refuse_by_tensors, refuse_misnamed
from triton_omni.bagel.files.weight_files import (
    FLOAT_TYPES,
    LOCAL_FILES,
    VAE_FILE,
    Files,
    StoredTensor,
    downloaded,
    read_tensor,
    transformer_files,
)
from triton_omni.bagel.spec.config import BagelConfig, read_config
from triton_omni.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

CONFIG_FILES = ("llm_config.json", "vit_config.json")
_SAMPLES, _SAMPLE_BYTES = 16, 4096
# Stored exports and TensorRT plans hold a hash of this exact text, so it must not change.
_SIZES = (
    "BagelConfig(transformer=TransformerConfig(layers={t.layers}, width={t.width}, mlp_width={t.mlp_width}, "
    "heads={t.heads}, kv_heads={t.kv_heads}, head_size={t.head_size}, vocabulary={t.vocabulary}, "
    "context={t.context}, rope_theta={t.rope_theta}, norm_eps={t.norm_eps}), vit=VitConfig("
    "layers={v.layers}, width={v.width}, mlp_width={v.mlp_width}, heads={v.heads}, patch={v.patch}, "
    "grid={v.grid}), vae=VaeConfig(widths={c.vae.widths}, blocks={c.vae.blocks}, "
    "channels={c.vae.channels}), latent_grid={c.latent_grid})"
)


class Checkpoint:
    """A model's files. `hub.open_checkpoint` makes one from the settings."""

    def __init__(
        self,
        path: Path,
        base: Path | None = None,
        merged: Iterable[Path] = (),
        adapters: Mapping[str, Path] = MappingProxyType({}),
        files: Files = LOCAL_FILES,
    ) -> None:
        """`path` is a folder or a file in one. The folder `base` supplies what it lacks."""
        self.path, self.folder, self.base = path, _folder_of(path), base
        self.tensors = _own_tensors(path, files)
        if base and (lacking := lacking_components(self.tensors)):
            spare = _read_vae(base, files) if lacking == [VAE] else {}
            spare = spare or _own_tensors(base, files)
            spare = {name: each for name, each in spare.items() if component_of(name) in lacking}
            refuse_misnamed(self.tensors, spare)
            self.tensors |= spare
        self._refuse_what_is_lacking()
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        text_config, vit_config = map(self.file, CONFIG_FILES)
        self.config = read_config(text_config, vit_config, shapes)
        self.merged = [StoredAdapter(each, self.tensors, files) for each in merged]
        # A request can name one of these.
        self.adapters = {name: self._switchable(each, files) for name, each in adapters.items()}

    def file(self, name: str) -> Path:
        """Return the model's own file of that name, or else the base model's."""
        own = self.folder / name
        return downloaded(self.base / name if self.base and not os.path.lexists(own) else own)

    def read(self, name: str, rows: slice | None = None) -> "Tensor":
        """Read a tensor or some of its `rows`. It keeps its dtype, or is float32 if an adapter is merged."""
        tensor = read_tensor(self.tensors[name], name, rows)
        for adapter in self.merged:
            if factors := adapter.factors.get(name):
                a, b = adapter.read(factors)
                tensor = tensor.float().addmm(b if rows is None else b[rows], a, alpha=factors.scale)
        return tensor

    def __reduce__(self) -> tuple[object, ...]:
        """Another process opens the files again, so that its fingerprint covers the bytes that it reads."""
        adapters = {name: each.file for name, each in self.adapters.items()}
        return Checkpoint, (self.path, self.base, [each.file for each in self.merged], adapters)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the sizes, the tokenizer and all weights. `api/fingerprint.py` describes its format."""
        tokenizer, sample = self.file("tokenizer.json"), _hash_samples(self.config, self.tensors, self.merged)
        digest = xxhash.xxh3_64(sample.encode())
        for _, tensor_hash in sorted(hash_tensors(self.tensors).items()):
            digest.update(tensor_hash.encode())
        with suppress(OSError):  # `Tokenizer` reports an unreadable file
            digest.update(tokenizer.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r", b""))
        return sample + digest.hexdigest()

    def identity(self, settings: Settings) -> dict[str, str]:
        """Return the facts on which all processes that work on one request must agree."""
        return {"version": __version__, "weights": self.fingerprint, "dtype": settings.precision}

    def _refuse_what_is_lacking(self) -> None:
        parts = lacking_components(self.tensors)
        if parts == [IMAGE_EXPERT]:  # only the DiT stage needs it, and its loader checks that
            parts = []
        lacking = [VAE_FILE if part == VAE else part for part in parts]
        lacking += [name for name in CONFIG_FILES if not self.file(name).exists()]
        if lacking:
            remedy = "give --base-model, such as ByteDance-Seed/BAGEL-7B-MoT, to supply what it lacks"
            ending = f", nor has its base {self.base}" if self.base else f"; {remedy}"
            raise SetupError(f"{self.path} has no {', no '.join(lacking)}{ending}")

    def _switchable(self, path: Path, files: Files) -> StoredAdapter:
        adapter = StoredAdapter(path, self.tensors, files)
        for weight in adapter.factors:
            if (part := component_of(weight)) != IMAGE_EXPERT:
                raise SetupError(
                    f"{adapter.file} changes the {part} ({weight}), but requests switch only adapters of "
                    "the image expert; give it with --merge-lora"
                )
        return adapter


def _own_tensors(path: Path, files: Files) -> dict[str, StoredTensor]:
    """Return the tensors of a folder, or those of one file and of the VAE beside it."""
    refuse_by_files(path, files)
    tensors: dict[str, StoredTensor] = {}
    for file in transformer_files(path, files):
        _add(tensors, file, files)
    refuse_by_tensors(path, tensors)
    if not any(map(component_of, tensors)):
        example = f", such as {min(tensors)}," if tensors else ""
        raise SetupError(f"{path} is not a BAGEL checkpoint: its tensors{example} have none of BAGEL's names")
    folder = _folder_of(path)
    if VAE_FILE in files.safetensors_in(folder) and (path.is_dir() or VAE in lacking_components(tensors)):
        _add(tensors, folder / VAE_FILE, files)
    return tensors


def lacking_components(tensors: Iterable[str]) -> list[str]:
    """Return the components that have no tensor at all. The loader refuses those that are incomplete."""
    present = set(map(component_of, tensors))
    return [name for name in COMPONENTS if name not in present]


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _read_vae(folder: Path, files: Files) -> dict[str, StoredTensor]:
    """Read only the VAE's header, as reading any other header would make its file be downloaded."""
    return files.header(folder / VAE_FILE) if VAE_FILE in files.safetensors_in(folder) else {}


def _add(tensors: dict[str, StoredTensor], file: Path, files: Files) -> None:
    header = files.header(file)
    if twice := sorted(header.keys() & tensors.keys()):
        other = tensors[twice[0]].file
        is_quantised = any(header[name].dtype not in FLOAT_TYPES for name in twice)
        raise SetupError(
            f"{file.parent}: both {other.name} and {file.name} hold {twice[0]}; "
            f"choose one, as in --model {other if is_quantised else file}"
        )
    tensors |= header


def _hash_samples(
    config: BagelConfig, tensors: Mapping[str, StoredTensor], merged: Sequence[StoredAdapter]
) -> str:
    """Hash samples of each tensor. Files of format 1 hold this hash, so it must never change."""
    digest = xxhash.xxh3_64(_SIZES.format(c=config, t=config.transformer, v=config.vit).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        with tensor.stamp.held_by(tensor.file), tensor.file.open("rb", buffering=0) as file:
            for offset in tensor.offsets[:: max(_SAMPLE_BYTES, len(tensor.offsets) // _SAMPLES)]:
                size = min(_SAMPLE_BYTES, tensor.offsets.stop - offset)
                digest.update(os.pread(file.fileno(), size, offset))
    for adapter in merged:
        digest.update(adapter.digest.encode())
    return digest.hexdigest()
