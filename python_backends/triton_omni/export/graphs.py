"""The VAE encoder, the VAE decoder and the ViT as ONNX graphs whose height and width are dynamic."""

from pathlib import Path

import msgspec
import onnx
import torch
from google.protobuf.message import DecodeError

from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.loading.loader import load_part
from triton_omni.export.onnx_layers import emit
from triton_omni.export.onnx_writer import INPUT, GraphWriter, SymbolicShape
from triton_omni.export.vision_parts import VisionPart, vision_parts


class GraphMetadata(msgspec.Struct, frozen=True):
    fingerprint: str
    dtype: str
    part: VisionPart


def write_graphs(checkpoint: Checkpoint, folder: Path, dtype: str) -> None:
    """Write NAME.onnx and NAME.onnx.data for each part. Inputs and outputs are float32 in either `dtype`."""
    folder.mkdir(parents=True, exist_ok=True)
    config = checkpoint.config
    output_shapes: dict[str, SymbolicShape] = {
        "vae_encoder": [1, 2 * config.vae.channels, "latent_height", "latent_width"],  # mean, log variance
        "vae_decoder": [1, 3, "picture_height", "picture_width"],
        "vit": [1, "patches", config.transformer.width],
    }
    for part in vision_parts(config):
        path = folder / f"{part.name}.onnx"
        module = load_part(checkpoint, part.module, getattr(torch, dtype))
        metadata = {"fingerprint": checkpoint.fingerprint, "dtype": dtype}
        metadata["part"] = msgspec.json.encode(part).decode()
        with path.with_suffix(".onnx.data").open("wb") as weights:
            graph = GraphWriter(weights, getattr(torch, dtype), metadata)
            result = graph.widen(emit(module, graph, graph.narrow(INPUT)))
        graph.save(path, result, [1, part.channels, "height", "width"], output_shapes[part.name])


def read_metadata(path: Path) -> GraphMetadata:
    try:
        props = {entry.key: entry.value for entry in onnx.load(path, load_external_data=False).metadata_props}
        part = msgspec.json.decode(props["part"], type=VisionPart)
        return GraphMetadata(props["fingerprint"], props["dtype"], part)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, KeyError, msgspec.DecodeError):
        raise SetupError(f"{path} is not a graph that `triton-omni export` wrote") from None
