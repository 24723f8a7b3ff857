"""The VAE encoder, the VAE decoder and the ViT as ONNX graphs whose height and width are dynamic."""

from pathlib import Path

import msgspec
import onnx
import torch
from google.protobuf.message import DecodeError

from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.config import BagelConfig
from triton_omni.bagel.loader import load_part
from triton_omni.bagel.parts import Part, parts
from triton_omni.errors import SetupError
from triton_omni.export.onnx_layers import emit
from triton_omni.export.onnx_writer import INPUT, GraphWriter


class Marks(msgspec.Struct, frozen=True):
    """What a graph's metadata says of it."""

    fingerprint: str
    dtype: str
    part: Part


def write_graphs(checkpoint: Checkpoint, folder: Path, dtype: str) -> None:
    """Write NAME.onnx and NAME.onnx.data for each part. Inputs and outputs are float32 in either `dtype`."""
    folder.mkdir(parents=True, exist_ok=True)
    for part in parts(checkpoint.config):
        path = folder / f"{part.name}.onnx"
        module = load_part(checkpoint, part.module, getattr(torch, dtype))
        with path.with_suffix(".onnx.data").open("wb") as weights:
            graph = GraphWriter(weights, getattr(torch, dtype))
            result = graph.widen(emit(module, graph, graph.narrow(INPUT)))
        marks = {
            "fingerprint": checkpoint.fingerprint,
            "dtype": dtype,
            "part": msgspec.json.encode(part).decode(),
        }
        input_shape: list[int | str] = [1, part.channels, "height", "width"]
        graph.save(path, result, input_shape, _output_shape(part, checkpoint.config), marks)


def read_marks(path: Path) -> Marks:
    try:
        marks = {entry.key: entry.value for entry in onnx.load(path, load_external_data=False).metadata_props}
        return Marks(marks["fingerprint"], marks["dtype"], msgspec.json.decode(marks["part"], type=Part))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, KeyError, msgspec.DecodeError):
        raise SetupError(f"{path} is not a graph that `triton-omni export` wrote") from None


def _output_shape(part: Part, config: BagelConfig) -> list[int | str]:
    shapes: dict[str, list[int | str]] = {
        "vae_encoder": [1, 2 * config.vae.channels, "latent_height", "latent_width"],  # mean, log variance
        "vae_decoder": [1, 3, "picture_height", "picture_width"],
        "vit": [1, "patches", config.transformer.width],
    }
    return shapes[part.name]
