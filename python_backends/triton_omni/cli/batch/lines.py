"""Makes a request for each sample of each row of a batch's file."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from triton_omni.api import images
from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.api.images.sources import is_path, read_mask, read_sources
from triton_omni.api.request import Request, parse_request
from triton_omni.cli.batch.fields import check_for_sources, split_fields
from triton_omni.cli.batch.names import Template, default_name, format_of
from triton_omni.cli.batch.rows import BACKSLASHES, Row, read_rows
from triton_omni.cli.batch.tables import read_cell
from triton_omni.cli.metadata import WITHOUT_EFFECT


@dataclass(frozen=True)
class Line:
    """One sample of a row."""

    number: int
    first: Request  # sample 0's, which all the row's samples share to save memory
    sources: tuple[str | Path, ...]  # these are read again when sent, as they may not all fit in memory
    hashes: dict[str, str]  # of each source and any mask, by its field
    digest: str  # a hash of everything that decides the output
    mask: str | Path | None = None
    name: str = ""  # the output's path in the folder
    sample: int = 0
    fields: dict[str, Any] | None = None  # those that are passed through

    @property
    def request(self) -> Request:
        seed = self.first.seed
        return self.first if seed is None else self.first.model_copy(update={"seed": seed + self.sample})

    def read_files(self) -> dict[str, Any]:
        """Read `images` and `mask`, and raise if they are no longer the ones that `digest` covers."""
        files, mask = read_sources(self.sources), read_mask(self.mask)
        for (field, now), given in zip(
            _hashes(files, mask).items(), (*self.sources, self.mask), strict=False
        ):
            if self.hashes[field] != now:
                raise InvalidArgument(f"{field}: {given} has changed since the run began")
        return {"images": files, "mask": mask}


def read_lines(
    path: Path,
    defaults: Mapping[str, object],
    sources: Sequence[str | Path],
    with_metadata: bool,
    mask: str | Path | None = None,
    samples: int = 1,
    template: Template | None = None,
) -> tuple[list[Line], dict[int, str]]:
    """Return the valid rows' samples, and an error message for each other row by its number."""
    hashes_of = cache(lambda sources, mask: _hashes(read_sources(sources), read_mask(mask)))

    def read(index: int, row: Row) -> Iterator[Line]:
        inputs, fields = _read_fields(row)
        own = _locate(inputs.pop("images"), path.parent) if "images" in inputs else tuple(sources)
        own_mask = _locate_mask(inputs.pop("mask"), path.parent) if "mask" in inputs else mask
        if not own:
            check_for_sources(fields)
        names = []
        if template:
            values = {f"{prefix}{name}": fields[name] for prefix in ("", "fields.") for name in fields}
            values |= {"prompt": inputs["text_input"], "index": index}
            names = [template.fill(row.number, values | {"sample": sample}) for sample in range(samples)]
        implied = {"output_format": format_of(names[0])} if names else {}
        request = parse_request({**implied, **defaults, **inputs, "previews": None})  # nobody would see them
        if request.seed is not None and request.seed + samples > 2**63:
            raise InvalidArgument(f"seed is {request.seed}: with --n {samples}, it would pass 2**63 - 1")
        hashes = hashes_of(own, own_mask)
        digests = list(_digests(request, hashes, with_metadata, samples))
        for sample, digest in enumerate(digests):
            name = names[sample] if names else default_name(row.number, request, digests[0], sample)
            yield Line(row.number, request, own, hashes, digest, own_mask, name, sample, fields or None)

    lines: list[Line] = []
    errors = {}
    for index, row in enumerate(read_rows(path)):
        try:
            lines += read(index, row)
        except InvalidArgument as error:
            errors[row.number] = str(error)
    return lines, errors


def _read_fields(row: Row) -> tuple[dict[str, Any], dict[str, Any]]:
    if isinstance(row.fields, str):
        raise InvalidArgument(row.fields)
    inputs, fields = split_fields(row.fields)
    if row.has_cells:
        inputs = {name: value for name in inputs if (value := read_cell(name, inputs[name])) is not None}
    if isinstance(inputs.get("messages"), list):
        inputs["messages"] = json.dumps(inputs["messages"])
    if isinstance(seed := inputs.get("seed"), float) and seed >= 2**53:
        raise InvalidArgument(f"seed is {seed}: it may have been rounded; write it as a whole number")
    try:
        msgspec.json.encode(fields)
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"its other fields cannot be recorded: {error}") from None
    return inputs, fields


def _locate(given: object, folder: Path) -> tuple[str | Path, ...]:
    listed: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(source, str) for source in listed):
        raise InvalidArgument(f"images is {quote(given)}: must be paths, base64 or URLs")
    return tuple(_locate_one(source, folder) for source in listed)


def _locate_one(source: str, folder: Path) -> str | Path:
    if len(source) < 4096 and not os.path.exists(folder / source):  # noqa: PTH110 (Path can raise)
        if re.search(r"[\b\t\n\f\r].*\.\w{3,4}$", source):
            raise InvalidArgument(f"there is no file {quote(source)}: {BACKSLASHES}")
        if re.match(r'"?([A-Za-z]:|\\)', source):
            remedy = "give the picture's path on this machine, or from the file's folder"
            raise InvalidArgument(f"{quote(source)} is a Windows path: {remedy}")
        if is_path(source, folder):
            source = source.replace("\\", "/")
    return folder / source if is_path(source, folder) else source


def _locate_mask(given: object, folder: Path) -> str | Path:
    if not isinstance(given, str):
        raise InvalidArgument(f"mask is {quote(given)}: must be a path, base64 or a URL")
    return _locate_one(given, folder)


def _hashes(sources: Sequence[bytes], mask: bytes | None) -> dict[str, str]:
    files = {f"images[{index}]": data for index, data in enumerate(sources)}
    if mask is not None:
        files["mask"] = mask
    return {field: hashlib.sha256(images.unwrap(data, field)).hexdigest() for field, data in files.items()}


def _digests(request: Request, hashes: Mapping[str, str], with_metadata: bool, samples: int) -> Iterator[str]:
    inputs = request.model_dump(mode="json", exclude=WITHOUT_EFFECT, exclude_defaults=True)
    if "mask" in hashes:
        inputs["mask"] = hashes["mask"]
    sources = [value for field, value in hashes.items() if field != "mask"]
    marked = with_metadata and request.draws
    for sample in range(samples):
        if sample:
            inputs |= {"sample": sample} if request.seed is None else {"seed": request.seed + sample}
        yield hashlib.sha256(json.dumps([inputs, sources, marked], sort_keys=True).encode()).hexdigest()
