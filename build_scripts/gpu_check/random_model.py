"""A `Pipeline` whose random weights are made on its device as it loads."""

import itertools
import re
import string
import tempfile
import zlib
from pathlib import Path

import tokenizers
import torch
from torch import Tensor

from triton_omni import Pipeline
from triton_omni.bagel.files.adapter_files import StoredAdapter
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import MARKER_NAMES
from triton_omni.bagel.files.weight_files import Stamp, StoredTensor
from triton_omni.bagel.loading.tensor_names import stored_shapes
from triton_omni.bagel.loading.writer import randomise
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.settings import Settings


class RandomCheckpoint(Checkpoint):
    """A checkpoint in which a tensor's numbers depend only on its name and the kind of device."""

    fingerprint = "random"

    def __init__(self, folder: Path, config: BagelConfig, device: torch.device) -> None:
        """`folder` holds the tokenizer."""
        self.folder, self.config, self._device = folder, config, device
        self.base, self.merged, self.adapters = None, [], {}
        self.tensors = {
            name: StoredTensor(folder, Stamp(0, 0, 0), "BF16", shape, range(0))
            for name, shape in stored_shapes(config).items()
        }

    @classmethod
    def in_folder(cls, folder: Path, config: BagelConfig, device: torch.device) -> "RandomCheckpoint":
        _write_tokenizer(folder / "tokenizer.json", config.transformer.vocabulary)
        return cls(folder, config, device)

    def __reduce__(self) -> tuple[object, ...]:
        """Another rank draws the same numbers, on the same device."""
        return RandomCheckpoint, (self.folder, self.config, self._device)

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        tensor = torch.empty(self.tensors[name].shape, dtype=torch.bfloat16, device=self._device)
        randomise(name, tensor, torch.Generator(self._device).manual_seed(zlib.crc32(name.encode())))
        for adapter in self.merged:
            if factors := adapter.factors.get(name):
                a, b = (factor.to(self._device) for factor in adapter.read(factors))
                tensor = tensor.float().addmm(b, a, alpha=factors.scale)
        return tensor if rows is None else tensor[rows].clone()


def _write_tokenizer(path: Path, vocabulary: int) -> None:
    """A letter of a prompt is one token. Every other id is a letter and a number, or a marker."""
    words = itertools.chain(string.ascii_letters, (f"t{number}" for number in itertools.count()))
    ids = dict(zip(words, range(vocabulary - len(MARKER_NAMES)), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(MARKER_NAMES))
    tokenizer.save(str(path))


def count_tokens(answer: str) -> int:
    return len(re.findall(r"<\|\w+\|>|[A-Za-z]", answer))


class RandomPipeline(Pipeline):
    def __init__(self, config: BagelConfig, device: torch.device, **settings: object) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self._random = RandomCheckpoint.in_folder(Path(folder), config, device)
            super().__init__(None, device=str(device), **settings)

    @property
    def settings(self) -> Settings:
        """These include what the memory plan has chosen."""
        return self._settings

    def _open_checkpoint(self) -> Checkpoint:
        checkpoint, pairs = self._random, (pair.split("=", 1) for pair in self._settings.lora)
        checkpoint.merged = [
            StoredAdapter(Path(path), checkpoint.tensors) for path in self._settings.merge_lora
        ]
        checkpoint.adapters = {name: StoredAdapter(Path(path), checkpoint.tensors) for name, path in pairs}
        return checkpoint
