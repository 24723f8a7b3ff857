"""Writes the random weights as a checkpoint folder, which a server's processes can load."""

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

import torch

from build_scripts.gpu_check.random_model import RandomCheckpoint
from triton_omni.bagel.files.weight_files import EMA_FILE
from triton_omni.bagel.loading.writer import write_configs
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.runtime.files import memory_file, path_of


@contextmanager
def random_folder(config: BagelConfig, device: torch.device) -> Iterator[Path]:
    """The weights lie in memory, so they need no room on a disk and are freed however this process ends."""
    with tempfile.TemporaryDirectory() as name, memory_file("weights") as weights:
        checkpoint = RandomCheckpoint.in_folder(folder := Path(name), config, device)
        _write_weights(checkpoint, weights, pinned=device.type == "cuda")
        torch.cuda.empty_cache()
        (folder / EMA_FILE).symlink_to(path_of(weights))
        write_configs(folder, config)
        yield folder


def _write_weights(checkpoint: RandomCheckpoint, file: FileIO, *, pinned: bool) -> None:
    """The safetensors library would need all tensors at once, and would copy them on one core."""
    header, end = {}, 0
    for name, stored in checkpoint.tensors.items():
        start, end = end, end + 2 * math.prod(stored.shape)
        header[name] = {"dtype": "BF16", "shape": stored.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    first = file.write(len(text).to_bytes(8, "little") + text)
    size = file.truncate(first + end)
    mapped = torch.from_file(str(path_of(file)), shared=True, size=size // 2, dtype=torch.bfloat16)
    places = mapped[first // 2 :].split([math.prod(each.shape) for each in checkpoint.tensors.values()])
    for name, place in zip(checkpoint.tensors, places, strict=True):
        # The driver would fill new pages on one core. From a pinned buffer, torch fills them on all.
        buffer = torch.empty(len(place), dtype=torch.bfloat16, pin_memory=pinned)
        place.copy_(buffer.copy_(checkpoint.read(name).flatten()))
