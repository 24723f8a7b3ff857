"""`triton-omni generate`, which runs one request."""

import io
import json
import os
import re
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import click
import numpy as np
from tqdm import tqdm

from triton_omni.api import images
from triton_omni.api.errors import SetupError
from triton_omni.api.images.sources import read_mask, read_sources
from triton_omni.api.request import Request, parse_request
from triton_omni.api.result import Result, Update
from triton_omni.cli import metadata
from triton_omni.cli.connection import Remote, choose_server, connect, connection_flags, take_settings
from triton_omni.cli.options import Callback, flags, given
from triton_omni.runtime.files import write_in_place

FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def input_flags(command: Callback) -> Callback:
    image = click.option(
        "--image",
        "sources",
        type=_file_or_url,
        multiple=True,
        metavar="FILE",
        help="A source image. Repeats.",
    )
    mask = click.option("--mask", type=_file_or_url, metavar="FILE", help="Edit only where this has alpha 0.")
    names = [name for name in Request.model_fields if name not in ("text_input", "previews")]
    return image(mask(flags(Request, names)(command)))


def _file_or_url(text: str) -> str | Path:
    return text if images.is_url(os.fsencode(text)) else Path(text)


def read_image_flags(paths: tuple[str | Path, ...]) -> list[bytes]:
    return [images.unwrap(data, str(path)) for path, data in zip(paths, read_sources(paths), strict=True)]


@click.command()
@click.argument("text", required=False)
@click.option("-o", "--output", type=Path, metavar="FILE", help="Default: bagel-REQUEST_ID.png.")
@click.option("--like", type=Path, metavar="FILE", help="Take TEXT and the inputs from a picture's metadata.")
@click.option("--metadata", "with_metadata", is_flag=True, help="Put the inputs in the picture's metadata.")
@click.option("--json", "as_json", is_flag=True, help="Print `info`, with the text in it, as JSON.")
@connection_flags
@input_flags
def generate(
    text: str | None,
    sources: tuple[str | Path, ...],
    mask: str | Path | None,
    output: Path | None,
    like: Path | None,
    with_metadata: bool,
    as_json: bool,
    url: Remote | None,
    config: Path | None,
    **values: object,
) -> None:
    """Run one request. Text goes to standard output, and each picture to a file."""
    if text is None and like is None:
        raise click.UsageError("Missing argument 'TEXT'.")
    settings = take_settings(values)
    typed = given({"output_format": output and FORMATS.get(output.suffix.lower()), "text_input": text})
    typed |= given(values)
    # Everything is checked first, because a model can take minutes to load.
    recipe = metadata.read(like, bool(sources), "messages" in typed, bool(mask)) if like else None
    inputs: dict[str, Any] = (recipe.request if recipe else {}) | typed
    request = parse_request(inputs)
    files, mask_file = read_image_flags(sources), read_mask(mask)
    if request.draws and output and output.suffix and "output_format" not in typed:
        raise SetupError(f"cannot write {output}: end it in {', '.join(FORMATS)}, or give --output-format")
    if request.draws or output:
        _check_writable(path := output or Path("bagel.png"))
        if request.interleaves:
            if path.exists() and not path.is_file():
                raise SetupError(f"cannot write an interleaved answer to {path}: each picture needs a file")
            _check_writable(numbered(path, 1))
    server = choose_server(url, config, settings)

    with connect(server) as client, closing(_Display(shows_text=not as_json)) as display:
        result = client.generate(images=files, mask=mask_file, on_update=display.show, **inputs)
    pictures = metadata.embed(result, request, len(files), bool(mask)) if with_metadata else result.files
    _save(pictures, result, request, output)
    if recipe and not recipe.has_the_model_of(result):
        other = "another model, adapter, precision, engine or set of kernels"
        click.echo(f"{like} was made by {other}, so this may differ", err=True)
    if as_json:
        texts = {"texts": result.texts} if request.interleaves else {}
        _print(json.dumps({**result.info, "text": result.text, **texts}) + "\n")


class _Display:
    def __init__(self, shows_text: bool = True) -> None:
        self._shows_text = shows_text
        self._bar: tqdm[NoReturn] | None = None
        self._line_is_open = False

    def show(self, update: Update) -> None:
        if update.text and self._shows_text:
            _print(printable(update.text) if sys.stdout.isatty() else update.text)
            self._line_is_open = True
        if update.event == "image":  # the next text begins on a new line, and the next picture has a new bar
            self.close()
        elif update.event == "step":
            bar = self._open_bar()
            if bar.total is None:  # restart the clock, so that the time in the queue does not count
                bar.bar_format, bar.desc = None, "denoising"
                bar.reset(update.steps)
            bar.update()
        elif update.position or (update.event == "queued" and self._bar is not None):
            self._open_bar().set_description_str(f"queued, pictures ahead: {update.position}")

    def _open_bar(self) -> "tqdm[NoReturn]":
        if self._bar is None:
            if self._line_is_open and sys.stdout.isatty():
                print(file=sys.stderr)
            self._bar = tqdm(bar_format="{desc}", unit="step")
        return self._bar

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        line_is_open, self._bar, self._line_is_open = self._line_is_open, None, False
        if line_is_open:
            _print("\n")


def _print(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
        raise SetupError(f"cannot write to standard output: {error.strerror}") from None


def printable(text: str) -> str:
    """Replace control characters, so that text from a model or a file cannot control the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def numbered(path: Path, number: int) -> Path:
    """Name a picture of an interleaved answer: `a.png` gives `a.1.png`, `a.2.png` and so on."""
    return path.with_name(f"{path.stem}.{number}{path.suffix}")


def latent_file(path: Path, result: Result) -> dict[Path, bytes]:
    """Return the file that goes beside the output `path`, if the result has a latent."""
    if not len(result.latent):
        return {}
    np.save(latent := io.BytesIO(), result.latent)
    return {Path(f"{path}.npy"): latent.getvalue()}


def _check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"cannot write {path}: give a file in a folder that exists and is writable")


def _save(pictures: list[bytes], result: Result, request: Request, output: Path | None) -> None:
    path = output or Path(f"bagel-{result.info['request_id']}.{request.output_format}")
    if request.interleaves:
        files = {numbered(path, number): picture for number, picture in enumerate(pictures, 1)}
    elif pictures:
        files = {path: pictures[0]}
    else:
        files = {path: result.text.encode()} if output else {}
    if result.trajectory:
        np.savez(arrays := io.BytesIO(), **result.trajectory._asdict())
        files[Path(f"{path}.npz")] = arrays.getvalue()
    write_in_place(latent_file(path, result) | files)
    if files:
        click.echo(f"wrote {', '.join(map(str, files))} (seed {result.info['seed']})", err=True)
    elif request.draws:
        click.echo(f"the answer has no picture (seed {result.info['seed']})", err=True)
    if request.interleaves and (stale := numbered(path, len(pictures) + 1)).exists():
        click.echo(f"{stale} and any higher numbers are from an earlier answer", err=True)
