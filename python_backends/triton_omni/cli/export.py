"""`triton-omni export`, which writes the model for TensorRT-LLM and TensorRT."""

from pathlib import Path

import click

from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.cli.options import flags, given
from triton_omni.settings import Settings, parse_settings


@click.command()
@click.option("--out", type=Path, required=True, metavar="DIR", help="The folder to write to.")
@flags(Settings, ["model", "revision", "base_model", "merge_lora"])
@click.option(
    "--dtype",
    metavar="bfloat16|float32",
    help="The precision. Default: the checkpoint's own for the text model, and float32 for ONNX.",
)
def export(out: Path, **values: object) -> None:
    """Write the text expert as a Qwen3 folder, and the VAE and the ViT as ONNX."""
    settings = parse_settings(given(values))
    dtype = settings.dtype if values["dtype"] else None
    checkpoint = open_checkpoint(settings)

    # These import torch, which the other commands start without.
    from triton_omni.export.graphs import write_graphs
    from triton_omni.export.staging import staged
    from triton_omni.export.text_model import MANIFEST, stored_dtype, write_text_model

    text_model = out / "text_model"
    with staged(out) as draft:
        if text_model.exists() and not (text_model / MANIFEST).is_file() and any(text_model.iterdir()):
            raise SetupError(f"{text_model} is not an earlier export; move it, or choose another --out")
        write_text_model(checkpoint, draft / text_model.name, dtype or stored_dtype(checkpoint))
        write_graphs(checkpoint, draft, dtype or "float32")
        written = sorted(entry.name for entry in draft.iterdir())
    for name in written:
        click.echo(out / name)
