"""The flags, progress reports and exit status of `triton-omni batch`."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import click
from tqdm import tqdm

from triton_omni.api.errors import RequestError, SetupError, quote
from triton_omni.api.images.sources import read_mask
from triton_omni.api.request import parse_request
from triton_omni.api.result import Result
from triton_omni.cli import metadata
from triton_omni.cli.batch.folder import Folder, open_folder
from triton_omni.cli.batch.identity import ModelIdentity, ask_for_model, read_model
from triton_omni.cli.batch.lines import Line, read_lines
from triton_omni.cli.batch.names import PICTURE, Place, Template
from triton_omni.cli.batch.runner import run_lines
from triton_omni.cli.connection import Remote, choose_server, connect, connection_flags, take_settings
from triton_omni.cli.generate import input_flags, printable, read_image_flags
from triton_omni.cli.options import given
from triton_omni.settings import Settings

_PATIENCE_S = 3600  # how long to wait for a full server that answers none of the lines
_MODEL_CHANGED = "the server's model changed during the run"


@click.command()
@click.argument("file", type=Path)
@click.option("--out", type=Path, required=True, metavar="DIR", help="The folder for the outputs.")
@click.option(
    "--n",
    "samples",
    type=click.IntRange(1, 100_000),
    default=1,
    metavar="N",
    help="How many samples to make of each prompt. Sample i uses the seed + i. Default: 1.",
)
@click.option(
    "--name-template",
    metavar="TEXT",
    help="Each output's path in DIR, as in {index:05}/samples/{sample:05}.png. Both count from 0.",
)
@click.option(
    "--metadata/--no-metadata",
    "with_metadata",
    default=True,
    help="Put the inputs in each picture's metadata. Default: true.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 1024),
    default=16,  # half of the pictures that a server admits by default, which leaves room for others
    metavar="N",
    help="How many requests to send at once. Default: 16.",
)
@connection_flags
@input_flags
def batch(
    file: Path,
    out: Path,
    samples: int,
    name_template: str | None,
    with_metadata: bool,
    concurrency: int,
    sources: tuple[str | Path, ...],
    mask: str | Path | None,
    url: Remote | None,
    config: Path | None,
    **values: object,
) -> None:
    """Run a request for each prompt of FILE, which is text, JSON or a table. `-` is standard input.

    The flags are the lines' defaults. A second run skips each output whose inputs and model are unchanged.
    """
    settings = take_settings(values)
    parse_request({**given(values), "text_input": ""})  # a wrong flag is one error, not one on each line
    read_image_flags(sources)
    read_mask(mask)
    server = choose_server(url, config, settings)
    template = None if name_template is None else Template(name_template)
    lines, errors = read_lines(file, given(values), sources, with_metadata, mask, samples, template)
    total = len(lines) + len(errors) * samples
    unit = "line" if samples == 1 else "sample"

    with open_folder(out) as folder, ExitStack() as running:
        Place(out).check((line.number, line.name, line.first) for line in lines)
        _print_notes(lines)
        client = cache(lambda: running.enter_context(connect(server, _PATIENCE_S)))
        left = []
        if lines:  # a private server starts only if it has work
            requests = (line.first for line in lines if not line.sample)
            model = read_model(server) if isinstance(server, Settings) else ask_for_model(client(), requests)
            left = folder.resume(lines, model)
            if template:
                _note_other_files(out, lines)
        for number, error in errors.items():
            _report(folder if lines else None, number, error)
        failed, kept = len(errors) * samples, len(lines) - len(left)
        if left:
            outcomes = run_lines(client(), left, concurrency)
            with tqdm(outcomes, total=total, initial=total - len(left), unit=unit) as bar:
                failed += _keep(bar, folder, model, with_metadata)
        if lines:
            folder.sort()
    click.echo(f"{total - kept - failed} made and {kept} kept in {out}", err=True)
    if failed:
        raise SetupError(f"{failed} of {total} {unit}s failed")


def _print_notes(lines: Sequence[Line]) -> None:
    if fields := dict.fromkeys(name for line in lines for name in line.fields or ()):
        click.echo(f"these fields are only passed through to the results: {quote([*fields], 400)}", err=True)
    first: dict[str, int] = {}
    seeded = (line for line in lines if line.first.seed is not None)
    if repeats := [line for line in seeded if first.setdefault(line.digest, line.number) != line.number]:
        click.echo(
            f"line {repeats[0].number} repeats the inputs and seed of line {first[repeats[0].digest]}, and "
            f"so its output (repeats in all: {len(repeats)}); for different samples of a prompt, use --n",
            err=True,
        )


def _note_other_files(out: Path, lines: Sequence[Line]) -> None:
    """An evaluator scores all that it finds beside the outputs, but `batch` moves only what is in its way."""
    ours = {out / line.name for line in lines}
    patterns = {(path.parent, f"*{path.suffix}") for path in ours}
    found = (path for folder, like in patterns for path in folder.glob(like) if path not in ours)
    if others := sorted(path for path in found if Path(PICTURE.sub(r"\1.txt", str(path))) not in ours):
        example = quote(str(others[0]), 200)
        click.echo(
            f"files that batch did not make lie among the outputs: {len(others)}, as {example}", err=True
        )


def _keep(
    outcomes: Iterable[tuple[Line, Result | RequestError]],
    folder: Folder,
    model: ModelIdentity,
    with_metadata: bool,
) -> int:
    """Store each output, and return how many lines failed."""
    failed = 0
    for line, outcome in outcomes:
        if isinstance(outcome, RequestError):
            _report(folder, line.number, str(outcome), line)
            failed += 1
            continue
        if not model.made(outcome.info):
            folder.add_error(line.number, _MODEL_CHANGED, line)
            raise SetupError(f"{_MODEL_CHANGED}; run again to make every line with the present one")
        pictures = outcome.files
        if with_metadata:
            pictures = metadata.embed(outcome, line.request, len(line.sources), line.mask is not None)
        folder.add(line, pictures, outcome)
    return failed


def _report(folder: Folder | None, number: int, error: str, line: Line | None = None) -> None:
    shown = printable(" ".join(error.splitlines())).encode(errors="backslashreplace").decode()
    sample = f", sample {line.sample}" if line and line.sample else ""
    tqdm.write(f"triton-omni: line {number}{sample}: {shown}", file=sys.stderr)
    if folder:
        folder.add_error(number, shown, line)
