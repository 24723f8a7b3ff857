"""BAGEL's text expert as a stock Hugging Face Qwen3 folder."""

import json
import math
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.components import EMBEDDINGS
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.bagel.loading.loader import check_tensors
from triton_omni.bagel.loading.tensor_names import sources
from triton_omni.bagel.model.models import TextModel
from triton_omni.bagel.spec.config import read_json

FORMAT_VERSION = 2
MANIFEST = "triton_omni.json"

_SHARD_BYTES = 2 << 30
_SOURCE_PREFIX = "language_model."


def stored_dtype(checkpoint: Checkpoint) -> str:
    """Return a dtype that holds the checkpoint's weights without rounding."""
    embeddings = checkpoint.tensors.get(EMBEDDINGS)
    return "bfloat16" if embeddings and embeddings.dtype == "BF16" else "float32"


def describe(checkpoint: Checkpoint, dtype: str) -> dict[str, object]:
    """Return the manifest that identifies an export."""
    return {"format": FORMAT_VERSION, "weights": checkpoint.fingerprint, "dtype": dtype}


def write_text_model(checkpoint: Checkpoint, folder: Path, dtype: str) -> None:
    """Write a new `folder`, holding one shard in memory at a time. `staging` makes that atomic."""
    precision: torch.dtype = getattr(torch, dtype)
    check_tensors(checkpoint, sources(TextModel, checkpoint.config))
    sizes = {name: math.prod(shape) * precision.itemsize for name, shape in _shapes(checkpoint).items()}
    shards = _pack(sizes)

    folder.mkdir()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        try:
            save_file({name: _read(checkpoint, name, precision) for name in names}, file, {"format": "pt"})
        except SafetensorError as error:  # which is how it reports a full disk
            raise OSError(str(error)) from None
        file.chmod(folder.stat().st_mode & 0o666)  # the library ignores the umask
        weight_map |= dict.fromkeys(names, file.name)
    _write_tokenizer(checkpoint, folder)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    # The config comes last, as no reader takes a folder without one for a model.
    documents = {"model.safetensors.index.json": index, MANIFEST: describe(checkpoint, dtype)}
    for name, content in {**documents, "config.json": _config(checkpoint, dtype)}.items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")


def _write_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    """If the served tokenizer combines several files, a copy of any one of them could contradict it."""
    tokenizer = checkpoint.tokenizer
    (folder / "tokenizer.json").write_text(tokenizer.text, encoding="utf-8")
    if (config := checkpoint.file("tokenizer_config.json")).is_file():
        added = {token.id: token.as_json() for token in tokenizer.tokens}
        values = read_json(config) | {"added_tokens_decoder": added}
        (folder / config.name).write_text(json.dumps(values, indent=1) + "\n")
    for source in map(tokenizer.sources[0].with_name, ("vocab.json", "merges.txt")):
        if source.is_file() and not tokenizer.is_amended:
            shutil.copyfile(source, folder / source.name)


def _shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for parts in sources(TextModel, checkpoint.config).values():
        for stored, shape in parts.items():
            shapes[name := stored.removeprefix(_SOURCE_PREFIX)] = shape
            if name.endswith("o_proj.weight"):
                shapes[name.removesuffix("weight") + "bias"] = shape[:1]
    return shapes


def _pack(sizes: dict[str, int]) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards


def _read(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Tensor:
    if name.endswith("o_proj.bias"):  # Qwen3 has all four attention biases or none; BAGEL lacks this one
        return torch.zeros(checkpoint.config.transformer.width, dtype=dtype)
    return checkpoint.read(_SOURCE_PREFIX + name).to(dtype)


def _config(checkpoint: Checkpoint, dtype: str) -> dict[str, object]:
    """Build the config by hand. transformers 5 would nest `rope_theta`, which TensorRT-LLM then ignores."""
    config, markers = checkpoint.config.transformer, Tokenizer(checkpoint).markers
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "torch_dtype": dtype,
        **config.as_json(),
        "head_dim": config.head_size,
        "hidden_act": "silu",
        "attention_bias": True,
        "rope_theta": float(config.rope_theta),
        "use_sliding_window": False,
        "tie_word_embeddings": False,
        "bos_token_id": markers.text_start,
        "eos_token_id": markers.text_end,
    }
