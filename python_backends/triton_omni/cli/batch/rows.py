"""Reads a batch's file as rows of fields: plain prompts, JSON Lines, one JSON document or a table."""

import json
import logging
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_omni.api.errors import InvalidArgument, SetupError, quote
from triton_omni.cli.batch.fields import INPUTS, without_repeats
from triton_omni.cli.batch.tables import find_header, is_laid_out, read_table

_log = logging.getLogger(__name__)

# A prompt may begin with {red|blue} or {masterpiece: 1.2}. These are objects, though they may be broken.
_OBJECT = re.compile(
    rf"""(?ix) \{{ \s* (?: \\?["\u201c\u201e] | '[^'{{}}|:]* (?:'|$) | \}}?$      # a quoted key, or none
                         | \w+ \s*:\s* ["'\u201c\[] (?: [^}}]* | .*\}}\W? ) $     # a bare key, a quoted value
                         | (?:{"|".join(INPUTS.values())}) \s*: [^{{}}]* \}}$ )   # only inputs
             | \{{ [^}}]* \b(?:prompt|text_input) \W{{0,2}} [:=]                   # a prompt's key, later
             | (?=.*\}}\W?$) [\W\d]* [a-z_]\w* "+ \s*:                            # a damaged start"""
)
_DOCUMENT = re.compile(
    r"""(?x) \s* (?: \[ \s* (?:\{\s*)? (?: ["\n] | '[^'\n]*' \s* [,:\]] ) | \[ \s* \] \s*$   # an array
                   | \[ \s* \{ \s* \w+ \s*:\s* ["']                              # one with bare keys
                   | \{ [ \t]* \n                                                # an indented object
                   | \{ \s* "[^"]*" \s*:\s* \{ .* (?: \}\s*\}\s*$ | [{,]\n ) )   # an object of objects"""
)
_UNREAD = (".xlsx", ".xls", ".ods", ".parquet", ".docx", ".rtf", ".pdf", ".yaml", ".yml", ".gz")
_FORMS = "give a prompt or a JSON object on each line, or a CSV or TSV table with a prompt column"
BACKSLASHES = "JSON reads a backslash as an escape, so write a Windows path with / and a backslash as \\\\"


@dataclass(frozen=True)
class Row:
    number: int  # of its line, or of its place in a JSON document
    fields: dict[str, Any] | str  # or what is wrong with it
    has_cells: bool = False  # then every value is text


def read_rows(path: Path) -> list[Row]:
    if (suffix := path.suffix.lower()) in _UNREAD:
        raise SetupError(f"{path} is a {path.suffix} file: {_FORMS}")
    try:
        rows = _parse(_read_lines(path), suffix)
    except InvalidArgument as error:
        raise SetupError(f"cannot read {path}: {error.detail}") from None
    if not rows:
        raise SetupError(f"{path} is empty: {_FORMS}")
    return rows


def _read_lines(path: Path) -> list[str]:
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        where = f"line {len(error.object[: error.start + 1].splitlines())} is not {error.encoding.upper()}"
        raise SetupError(f"{path} is not text that batch reads, as {where}: save it as UTF-8") from None
    if "\0" in text:
        raise SetupError(f"{path} is not text: save it as UTF-8")
    # Files that were joined have a byte-order mark inside, and DOS ends a file with Ctrl-Z.
    lines = [line.strip("\ufeff\x1a") for line in re.split(r"\r\n|\r|\n", text)]
    if fenced := re.fullmatch(r"(?s)(\s*)```\w*(\n.*\n)```\s*", "\n".join(lines)):  # as pasted from a chat
        return "".join(fenced.groups()).split("\n")
    return lines


def _parse(lines: Sequence[str], suffix: str) -> list[Row]:
    texts = {number: text for number, line in enumerate(lines, 1) if (text := line.strip())}
    is_table, is_json = suffix in (".csv", ".tsv"), suffix in (".jsonl", ".ndjson", ".json")
    if _DOCUMENT.match(whole := "\n".join(lines)):
        return _read_document(_load(whole))
    if is_laid_out(lines):
        raise InvalidArgument(f"it is a table laid out for reading: {_FORMS}")
    objects = {number for number, text in texts.items() if _OBJECT.match(text)}
    if not is_json and (header := find_header(lines, is_table)):
        place, delimiter = header
        if not is_table:
            _log.warning("line %d is read as a table's header; to draw it, write JSON Lines", place + 1)
        if is_table or delimiter in lines[place] or not any(texts[number][0] == "{" for number in objects):
            return [Row(number, cells, True) for number, cells in read_table(lines, *header).items()]
        del texts[place + 1]  # it is a title above objects
    is_json = is_json or 2 * len(objects) >= len(texts)
    has_tabs = 2 * sum("\t" in text for text in texts.values()) >= len(texts)
    if not is_json and (is_table or has_tabs):
        kind = "it is a table" if is_table else "it has tabs, as a table does"
        raise InvalidArgument(f"{kind}, but no header with a column named prompt")
    return [
        Row(number, _read_object(text) if is_json or number in objects else {"text_input": text})
        for number, text in texts.items()
    ]


def _read_document(document: Any) -> list[Row]:
    if isinstance(document, list):
        items = [{"text_input": item.strip()} if isinstance(item, str) else item for item in document]
    elif all(isinstance(item, dict) for item in document.values()):
        items = [{"key": key, **item} for key, item in document.items()]
    else:
        items = [document]
    return [Row(number, _as_fields(item)) for number, item in enumerate(items, 1)]


def _read_object(text: str) -> dict[str, Any] | str:
    try:
        return _as_fields(_load(text))
    except InvalidArgument as error:
        return error.detail


def _as_fields(item: object) -> dict[str, Any] | str:
    if isinstance(item, dict):
        return item
    return f'it is {quote(item)}: must be an object, as in {{"text_input": "a cat"}}'


def _load(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        advice = f": {BACKSLASHES}" if "escape" in error.msg else ""
        reason = f"({error.msg}, {line}column {error.colno}){advice}"
    except (ValueError, RecursionError) as error:
        reason = f"({error})"
    raise InvalidArgument(f"it is not valid JSON {reason}")
