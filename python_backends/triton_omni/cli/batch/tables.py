"""Reads tables as spreadsheets, pandas and PowerShell save them."""

import ast
import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.api.request import Request
from triton_omni.cli.batch.fields import INPUTS, OTHER_PROMPTS, letters, split_fields, without_repeats
from triton_omni.settings.spellings import milliseconds, whole_number

_TITLE_LINES = 20  # how far down the header may be
_PREAMBLE = re.compile(r'#TYPE |"?sep=.|\W*$')  # PowerShell's, Excel's, or an empty row
_FAILED_CELL = re.compile(r"#(NAME\?|REF!|VALUE!|DIV/0!|NUM!|N/A|ERROR!)|System\.Object\[\]")
_TYPES = {
    name: {option.get("type") for option in schema.get("anyOf", [schema])}
    for name, schema in Request.model_json_schema()["properties"].items()
} | {"images": {"array"}}


def find_header(lines: Sequence[str], is_table: bool) -> tuple[int, str] | None:
    """Return the header's place and its delimiter. Unless the file's name says so, it may be no table."""
    for place, line in enumerate(lines[:_TITLE_LINES]):
        is_first = all(map(_PREAMBLE.match, lines[:place]))
        for delimiter in "\t;," if "{" not in line else "":
            names = [letters(cell) for cell in line.split(delimiter)]
            prompts = [INPUTS.get(name) == "text_input" for name in names]
            known = sum(name in INPUTS or name in OTHER_PROMPTS for name in names)
            if len(names) == 1:
                is_alone = delimiter == "," and not re.search(r"[\t;]", line)
                if is_alone and known and (is_table or (is_first and (prompts[0] or names == ["caption"]))):
                    return place, "\t"  # so that a comma needs no quotes
            elif is_table and known:
                return place, delimiter
            elif is_first and known:
                # A prompt may have such a word between commas too, but then with spaces and other words.
                is_terse = not any(" " in cell for cell in line.split(delimiter)) and len(lines) > place + 1
                if prompts[0] or (any(prompts) and f"{delimiter} " not in line) or (is_terse and known > 1):
                    return place, delimiter
            elif any(prompts) and f"{delimiter} " not in line:
                raise InvalidArgument(f"line {place + 1} is a table's header: remove the lines above it")
    return None


def read_table(lines: Sequence[str], start: int, delimiter: str) -> dict[int, dict[str, str] | str]:
    """Return each row's filled cells by their columns, or what is wrong with the row, by its line."""
    is_spaced = f"{delimiter} " in lines[start]
    try:
        records = list(_records(lines, start, delimiter, csv.QUOTE_MINIMAL, is_spaced))
    except InvalidArgument:
        # Google Sheets and PartiPrompts quote nothing between tabs, so a quote there may be a prompt's own.
        quoted = (cell for line in lines for cell in line.split("\t") if cell.startswith('"'))
        if delimiter != "\t" or any(cell.count('"') % 2 or '""' in cell for cell in quoted):
            raise
        records = list(_records(lines, start, delimiter, csv.QUOTE_NONE, is_spaced))
    header = [re.sub(r"^Unnamed: [\d.]+$", "", name.strip()) for name in records[0][1]]
    prompt = header.index(
        split_fields(without_repeats((name, name) for name in header if name))[0]["text_input"]
    )
    first = next(place for place, name in enumerate(header) if name)  # pandas' index has no name
    rows: dict[int, dict[str, str] | str] = {}
    for number, cells in records[1:]:
        filled = {place: text for place, cell in enumerate(cells) if (text := cell.strip())}
        if not filled or cells == records[0][1]:  # files that were joined repeat the header
            continue
        is_cut = delimiter != "\t" and re.match(r" +\S", "".join(cells[prompt + 1 : prompt + 2]))
        if is_cut or any(place >= len(header) or not header[place] for place in filled if place >= first):
            rows[number] = f"it does not fit the header; put a cell that holds {quote(delimiter)} in quotes"
        else:
            rows[number] = {header[place]: text for place, text in filled.items() if place >= first}
    return rows


def _records(
    lines: Sequence[str], start: int, delimiter: str, quoting: Any, is_spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(2**31 - 1)  # a cell may be a picture in base64
    text = (f"{line}\n" for line in lines[start:])
    reader = csv.reader(text, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True)
    between_cells = re.compile("\t" if delimiter == "\t" else rf"{delimiter}(?=\S)")
    place, gaps = start, lines[start].count(delimiter)
    with suppress(csv.Error):
        for cells in reader:
            own = lines[place : start + reader.line_num]
            # Two stray quotes make one cell of all the rows between them.
            if gaps and len(own) > 1 and all(len(between_cells.findall(line)) >= gaps for line in own):
                break
            yield place + 1, cells
            place += len(own)
        else:
            return
    remedy = "put the whole cell in quotes, and double each quote inside it"
    raise InvalidArgument(f"line {place + 1} has a quote that does not close at its cell's end: {remedy}")


def read_cell(name: str, text: str) -> object:
    """Give an input's cell the value that it would have in JSON."""
    types = _TYPES.get(name, ())
    try:
        if _FAILED_CELL.fullmatch(text):
            raise ValueError("the program that saved the table lost this value")
        if name != "text_input" and text in ("NA", "N/A", "NaN", "nan", "NULL", "null"):
            return None
        if "integer" in types:
            if name == "seed" and re.search(r"\d[eE][+-]?\d|\d{16}[.,]", text):
                raise ValueError("it may have been rounded; format the column as text")
            return milliseconds(text) if name.endswith("_ms") else whole_number(text)
    except ValueError as error:
        raise InvalidArgument(f"{name} is {quote(text)}: {error}") from None
    if "number" in types and not re.fullmatch(r"[1-9]\d*,\d{3}", text):
        return text.replace(",", ".")
    if name == "cfg_interval":
        return [part.replace(",", ".") for part in re.split(r"[,;]?\s+|;|(?<=\.\d),", text.strip("[()] "))]
    if "array" in types and re.match(r"""\[\s*["'\]]""", text):
        for read in json.loads, ast.literal_eval:  # pandas writes a list as Python does
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return read(text)
        raise InvalidArgument(f'{name} is {quote(text)}: must be a list, as in ["a", "b"], with / in paths')
    return text
