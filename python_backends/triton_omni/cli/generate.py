"""`triton-omni generate`."""

import os
import re
import sys
from pathlib import Path
from typing import NoReturn

import click
import numpy as np
from tqdm import tqdm

from triton_omni import images
from triton_omni.cli.connection import PRIVATE_SETTINGS, connect, connection_flags
from triton_omni.cli.options import flags, given
from triton_omni.errors import SetupError
from triton_omni.request import Request, parse_request
from triton_omni.result import Result, Update
from triton_omni.sources import read_sources

_FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command()
@click.argument("text")
@click.option("--image", "sources", type=Path, multiple=True, metavar="FILE", help="A source image. Repeats.")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Default: bagel-REQUEST_ID.png.")
@connection_flags
@flags(Request, [name for name in Request.model_fields if name != "text_input"])
def generate(
    text: str,
    sources: tuple[Path, ...],
    output: Path | None,
    url: str | None,
    config: Path | None,
    **values: object,
) -> None:
    """Run one request. Text goes to standard output, and a picture to a file."""
    settings = {name: values.pop(name) for name in PRIVATE_SETTINGS}
    inputs = given({"output_format": output and _FORMATS.get(output.suffix.lower())}) | given(values)
    # All that can be refused here is, before a model takes minutes to load.
    request = parse_request({**inputs, "text_input": text})
    files = [
        images.unwrap(data, str(path)) for path, data in zip(sources, read_sources(sources), strict=True)
    ]
    if request.modality == "image" and output and output.suffix and "output_format" not in inputs:
        raise SetupError(f"cannot write {output}: end it in {', '.join(_FORMATS)}, or give --output-format")
    if request.modality == "image" or output:
        _check_writable(output or Path("bagel.png"))

    with connect(url, config, settings) as client, _Display() as display:
        result = client.generate(text, files, on_update=display.show, **inputs)
    _save(result, request, output)


class _Display:
    def __init__(self) -> None:
        self._bar: tqdm[NoReturn] | None = None
        self._line_is_open = False

    def __enter__(self) -> "_Display":
        return self

    def show(self, update: Update) -> None:
        if update.text:
            # The model's text must not be able to steer a terminal.
            sys.stdout.write(
                _CONTROL_CHARACTERS.sub("\ufffd", update.text) if sys.stdout.isatty() else update.text
            )
            sys.stdout.flush()
            self._line_is_open = True
        if update.event == "step":
            if self._bar is None:
                if self._line_is_open and sys.stdout.isatty():
                    print(file=sys.stderr)
                self._bar = tqdm(total=update.steps, desc="denoising", unit="step")
            self._bar.update()

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._line_is_open:
            print()


def _check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"cannot write {path}: give a file in a folder that exists and is writable")


def _save(result: Result, request: Request, output: Path | None) -> None:
    if not result.image_bytes and output is None:
        return
    path = output or Path(f"bagel-{result.info['request_id']}.{request.output_format}")
    try:
        path.write_bytes(result.image_bytes or result.text.encode())
        if len(result.latent):
            np.save(f"{path}.npy", result.latent)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
    click.echo(f"wrote {path} (seed {result.info['seed']})", err=True)
