"""A `Pipeline` whose random weights are made on its device as it loads. Writing them would take minutes."""

import itertools
import string
import tempfile
import zlib
from pathlib import Path

import tokenizers
import torch
from torch import Tensor

from triton_omni import Pipeline
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.config import BagelConfig
from triton_omni.bagel.models import ImageModel, TextModel
from triton_omni.bagel.random_weights import randomise
from triton_omni.bagel.tensor_names import sources
from triton_omni.bagel.tokenizer import MARKER_NAMES
from triton_omni.bagel.weight_files import StoredTensor
from triton_omni.runtime.settings import Settings


class _RandomCheckpoint(Checkpoint):
    fingerprint = "random"

    def __init__(self, folder: Path, config: BagelConfig, device: torch.device) -> None:
        self.folder, self.config, self._device = folder, config, device
        with torch.device("meta"):
            stored = [*sources(TextModel(config)).values(), *sources(ImageModel(config)).values()]
        self.tensors = {
            name: StoredTensor(folder, "BF16", shape, range(0))
            for parts in stored
            for name, shape in parts.items()
        }

    def __reduce__(self) -> tuple[object, ...]:
        """Another rank draws the same numbers, on the same device."""
        return _RandomCheckpoint, (self.folder, self.config, self._device)

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        tensor = torch.empty(self.tensors[name].shape, dtype=torch.bfloat16, device=self._device)
        randomise(name, tensor, torch.Generator(self._device).manual_seed(zlib.crc32(name.encode())))
        return tensor if rows is None else tensor[rows].clone()


def _write_tokenizer(path: Path, vocabulary: int) -> None:
    """A letter of a prompt is one token, and every id is some text, so every token makes an update."""
    letters = string.ascii_letters
    words = ("".join(word) for size in itertools.count(1) for word in itertools.product(letters, repeat=size))
    ids = dict(zip(words, range(vocabulary - len(MARKER_NAMES)), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(MARKER_NAMES))
    tokenizer.save(str(path))


class RandomPipeline(Pipeline):
    def __init__(self, config: BagelConfig, device: torch.device, **settings: object) -> None:
        with tempfile.TemporaryDirectory() as folder:
            _write_tokenizer(Path(folder, "tokenizer.json"), config.transformer.vocabulary)
            self._random = _RandomCheckpoint(Path(folder), config, device)
            super().__init__(None, device=str(device), **settings)

    @property
    def settings(self) -> Settings:
        """As the plan has left them."""
        return self._settings

    def _open_checkpoint(self) -> Checkpoint:
        return self._random
