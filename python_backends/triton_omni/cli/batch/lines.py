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
from triton_omni.api.images.sources import is_path, read_sources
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
    hashes: tuple[str, ...]  # one for each source
    digest: str  # a hash of everything that decides the output

    def read_sources(self) -> list[bytes]:
        """Read the source images, and raise if they are no longer the ones that `digest` covers."""
        files = read_sources(self.sources)
        for index, (then, now) in enumerate(zip(self.hashes, _hashes(files), strict=True)):
            if then != now:
                raise InvalidArgument(
                    f"images[{index}]: {self.sources[index]} has changed since the run began"
                )
        return files


def read_lines(
    path: Path, defaults: Mapping[str, object], sources: Sequence[Path], with_metadata: bool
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
            request = parse_request({**defaults, **inputs, "previews": None})  # nobody would see them
            hashes = _hashes(read_sources(own))
            lines.append(Line(number, request, own, hashes, _digest(request, hashes, with_metadata)))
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
        raise InvalidArgument(f"images is {quote(given)}: must be paths, base64 or data: URLs")
    return tuple(folder / source if is_path(source, folder) else source for source in listed)


def _hashes(sources: Sequence[bytes]) -> tuple[str, ...]:
    files = (images.unwrap(data, f"images[{index}]") for index, data in enumerate(sources))
    return tuple(hashlib.sha256(file).hexdigest() for file in files)


def _digest(request: Request, hashes: Sequence[str], with_metadata: bool) -> str:
    inputs = request.model_dump(mode="json", exclude=WITHOUT_EFFECT, exclude_defaults=True)
    marked = with_metadata and request.draws
    return hashlib.sha256(json.dumps([inputs, hashes, marked], sort_keys=True).encode()).hexdigest()
