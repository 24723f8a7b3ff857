"""Reads a batch file's lines as requests."""

import hashlib
import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_omni.api import images
from triton_omni.api.errors import InvalidArgument, SetupError, quote
from triton_omni.api.images.sources import is_path, read_mask, read_sources
from triton_omni.api.request import Request, parse_request
from triton_omni.cli.metadata import WITHOUT_EFFECT

_OBJECT = re.compile(r"""\{\s*(["'\u201c]|\w+\s*:.*\}$)""")  # a prompt may begin with {red|blue}
_WHOLE_JSON = re.compile(r"""\s*(\[\s*[{"\r\n]|\{[ \t]*[\r\n])""")
_NOT_LINES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".docx", ".rtf", ".pdf", ".yaml", ".yml", ".gz")
_ALIASES = {"prompt": "text_input", "image": "images"}
_FORMS = "give a prompt on each line, or a JSON object on each line"


@dataclass(frozen=True)
class Line:
    number: int
    request: Request
    sources: tuple[str | Path, ...]  # these are read again when sent, as they may not all fit in memory
    hashes: dict[str, str]  # of each source and any mask, by its field
    digest: str  # a hash of everything that decides the output
    mask: str | Path | None = None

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
) -> tuple[list[Line], dict[int, str]]:
    """Return the valid lines, and an error message for each other line by its number."""
    numbered = enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), 1)
    # Files that were joined have a byte-order mark inside, and DOS ends a file with Ctrl-Z.
    texts = {number: text for number, raw in numbered if (text := raw.strip("\ufeff\x1a").strip())}
    if not texts:
        raise SetupError(f"{path} is empty: {_FORMS}")
    objects = sum(bool(_OBJECT.match(text)) for text in texts.values())
    only_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or 2 * objects >= len(texts)
    lines, errors = [], {}
    for number, text in texts.items():
        try:
            inputs = _parse_object(text) if only_json or _OBJECT.match(text) else {"text_input": text}
            own = _locate(inputs.pop("images"), path.parent) if "images" in inputs else tuple(sources)
            own_mask = _locate_mask(inputs.pop("mask"), path.parent) if "mask" in inputs else mask
            request = parse_request({**defaults, **inputs, "previews": None})  # nobody would see them
            hashes = _hashes(read_sources(own), read_mask(own_mask))
            lines.append(
                Line(number, request, own, hashes, _digest(request, hashes, with_metadata), own_mask)
            )
        except InvalidArgument as error:
            errors[number] = str(error)
    return lines, errors


def _read_text(path: Path) -> str:
    if path.suffix.lower() in _NOT_LINES:
        raise SetupError(f"{path} is a {path.suffix} file: {_FORMS}")
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        # A byte that is not UTF-8 then spoils only its own line.
        text = content.decode(json.detect_encoding(content), "surrogateescape")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise SetupError(f"{path} is not text: save it as UTF-8")
    if _WHOLE_JSON.match(text):
        raise SetupError(f"{path} is one JSON document, not JSON Lines: {_FORMS}")
    return text


def _parse_object(text: str) -> dict[str, Any]:
    try:
        inputs = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InvalidArgument(f"it is not valid JSON ({reason})") from None
    if not isinstance(inputs, dict):
        raise InvalidArgument(f'it is {quote(inputs)}: must be an object, as in {{"text_input": "a cat"}}')
    inputs = _without_repeats([(_ALIASES.get(name) or name, value) for name, value in inputs.items()])
    if isinstance(inputs.get("messages"), list):
        inputs["messages"] = json.dumps(inputs["messages"])
    return {name: value for name, value in inputs.items() if value is not None}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, of which `json` would silently keep the last value."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise InvalidArgument(f"it sets {quote(name)} more than once")
        values[name] = value
    return values


def _locate(given: object, folder: Path) -> tuple[str | Path, ...]:
    listed: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(source, str) for source in listed):
        raise InvalidArgument(f"images is {quote(given)}: must be paths, base64 or URLs")
    return tuple(folder / source if is_path(source, folder) else source for source in listed)


def _locate_mask(given: object, folder: Path) -> str | Path:
    if not isinstance(given, str):
        raise InvalidArgument(f"mask is {quote(given)}: must be a path, base64 or a URL")
    return _locate(given, folder)[0]


def _hashes(sources: Sequence[bytes], mask: bytes | None) -> dict[str, str]:
    files = {f"images[{index}]": data for index, data in enumerate(sources)}
    if mask is not None:
        files["mask"] = mask
    return {field: hashlib.sha256(images.unwrap(data, field)).hexdigest() for field, data in files.items()}


def _digest(request: Request, hashes: Mapping[str, str], with_metadata: bool) -> str:
    inputs = request.model_dump(mode="json", exclude=WITHOUT_EFFECT, exclude_defaults=True)
    if "mask" in hashes:
        inputs["mask"] = hashes["mask"]
    sources = [value for field, value in hashes.items() if field != "mask"]
    marked = with_metadata and request.draws
    return hashlib.sha256(json.dumps([inputs, sources, marked], sort_keys=True).encode()).hexdigest()
