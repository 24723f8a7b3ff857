"""A checkpoint: which tensors a model has, and in which files. Opening one reads only the headers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

import xxhash

from triton_omni.api.errors import SetupError, quote
from triton_omni.api.version import __version__
from triton_omni.bagel.files.adapter_files import StoredAdapter
from triton_omni.bagel.files.components import EMBEDDINGS, IMAGE_EXPERT, VAE, component_of, lacking_components
from triton_omni.bagel.files.model_tensors import find_tensors
from triton_omni.bagel.files.tensor_contents import hash_tensors
from triton_omni.bagel.files.tokenizer_files import StoredTokenizer, added_tokens, read_tokenizer
from triton_omni.bagel.files.weight_files import (
    LOCAL_FILES,
    TOKENIZER_FOLDER,
    VAE_FILE,
    Files,
    StoredTensor,
    downloaded,
    read_tensor,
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
        self.path, self.folder, self.base = path, path if path.is_dir() else path.parent, base
        self.tensors = find_tensors(path, base, files)
        self._refuse_what_is_lacking()
        self.config = self._read_config()
        self.merged = [StoredAdapter(each, self.tensors, files) for each in merged]
        # A request can name one of these.
        self.adapters = {name: self.switchable(each, files) for name, each in adapters.items()}
        self._refuse_unknown_tokens(self.folder / TOKENIZER_FOLDER)
        for adapter in (*self.merged, *self.adapters.values()):
            for folder in adapter.file.parent, adapter.file.with_name(TOKENIZER_FOLDER):
                self._refuse_unknown_tokens(folder)

    @cached_property
    def tokenizer(self) -> StoredTokenizer:
        return read_tokenizer(self.folder, self.base)

    def file(self, name: str) -> Path:
        """Return the model's own file of that name, or else the base model's."""
        own = self.folder / name
        return downloaded(self.base / name if self.base and not os.path.lexists(own) else own)

    def read(self, name: str, rows: slice | None = None) -> "Tensor":
        """Read a tensor or some of its `rows`. It keeps its dtype, or is float32 if an adapter is merged."""
        tensor = read_tensor(self.tensors[name], rows)
        for adapter in self.merged:
            if factors := adapter.factors.get(name):
                a, b = adapter.read(factors)
                tensor = tensor.float().addmm(b if rows is None else b[rows], a, alpha=factors.scale)
        return tensor

    def __reduce__(self) -> tuple[object, ...]:
        """Another process opens the files again, so that its fingerprint covers the bytes that it reads.

        That process is a rank, which needs no file of a switchable adapter.
        """
        return Checkpoint, (self.path, self.base, [each.file for each in self.merged])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the sizes, the tokenizer and all weights. `api/fingerprint.py` describes its format."""
        tokenizer = self.tokenizer
        extras = [adapter.digest for adapter in self.merged] + [tokenizer.text] * tokenizer.is_amended
        sample = _hash_samples(self.config, self.tensors, extras)
        digest = xxhash.xxh3_64(sample.encode())
        for _, tensor_hash in sorted(hash_tensors(self.tensors).items()):
            digest.update(tensor_hash.encode())
        digest.update(tokenizer.text.encode())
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

    def _read_config(self) -> BagelConfig:
        text_config, vit_config = map(self.file, CONFIG_FILES)
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        config = read_config(text_config, vit_config, shapes)
        # A trainer resizes the table to fit its tokenizer, and may save no config.
        declared = config.transformer.vocabulary
        rows = (shapes.get(EMBEDDINGS) or (declared,))[0]
        if rows != declared and self._lacks_tokens(rows, declared):
            raise SetupError(
                f"{self.tensors[EMBEDDINGS].file} embeds {rows} tokens, but {text_config} declares "
                f"{declared} and the tokenizer has {self.tokenizer.largest_id + 1}; put the trainer's "
                f"tokenizer files into {self.folder}, or correct vocab_size if it added no tokens"
            )
        return replace(config, transformer=replace(config.transformer, vocabulary=rows))

    def _lacks_tokens(self, rows: int, declared: int) -> bool:
        """Qwen's table is padded, so resizing it for a few more tokens makes it smaller."""
        tokens = self.tokenizer.largest_id + 1
        if rows > declared:
            return tokens <= declared
        return tokens < rows and all(each.is_qwens for each in self.tokenizer.tokens)

    def _refuse_unknown_tokens(self, folder: Path) -> None:
        """Trainers also save their tokenizer beside an adapter or in a subfolder, where it is not read."""
        added = [each for each in added_tokens(folder) if not each.is_qwens]
        served = {(each.id, each.content) for each in self.tokenizer.tokens} if added else set()
        for token in added:
            if (token.id, token.content) not in served:
                raise SetupError(
                    f"{token.file} adds the token {quote(token.content)} as {token.id}, but the model's "
                    "tokenizer does not; copy the tokenizer's files into the folder of your --model, "
                    "or move them away if they are another model's"
                )

    def switchable(self, path: Path, files: Files) -> StoredAdapter:
        """Open an adapter that requests may pick."""
        adapter = StoredAdapter(path, self.tensors, files)
        for weight in adapter.factors:
            if (part := component_of(weight)) != IMAGE_EXPERT:
                raise SetupError(
                    f"{adapter.file} changes the {part} ({weight}), but requests switch only adapters of "
                    "the image expert; give it with --merge-lora"
                )
        return adapter


def _hash_samples(config: BagelConfig, tensors: Mapping[str, StoredTensor], extras: Sequence[str]) -> str:
    """Hash samples of each tensor. Files of format 1 hold this hash, so it must never change."""
    digest = xxhash.xxh3_64(_SIZES.format(c=config, t=config.transformer, v=config.vit).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        with tensor.stamp.held_by(tensor.file), tensor.file.open("rb", buffering=0) as file:
            for offset in tensor.offsets[:: max(_SAMPLE_BYTES, len(tensor.offsets) // _SAMPLES)]:
                size = min(_SAMPLE_BYTES, tensor.offsets.stop - offset)
                digest.update(os.pread(file.fileno(), size, offset))
    digest.update("".join(extras).encode())
    return digest.hexdigest()
