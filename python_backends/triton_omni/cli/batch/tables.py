"""Reads tables as spreadsheets, pandas and PowerShell save them."""

import ast
import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.api.request import Request
from triton_omni.api.tensors import PAIRS
from triton_omni.cli.batch.fields import INPUTS, OTHER_PROMPTS, letters, split_fields, without_repeats
from triton_omni.settings.spellings import milliseconds, whole_number

_TITLE_LINES = 20  # how far down the header may be
_PREAMBLE = re.compile(r'#TYPE |"?sep=.|\W*$')  # PowerShell's, Excel's, or an empty row
_USUAL_COLUMN = re.compile(
    rf"{'|'.join(OTHER_PROMPTS)}|(sub)?category|challenge|note|tag|type|index|no|(file)?name|(item|image)?id"
    r"|(positive|edit)prompt|prompt(id|text|en|english)"
)
_FAILED_CELL = re.compile(r"#(NAME\?|REF!|VALUE!|DIV/0!|NUM!|N/A|ERROR!)|System\.Object\[\]")
_TYPES = {
    name: {option.get("type") for option in schema.get("anyOf", [schema])}
    for name, schema in Request.model_json_schema()["properties"].items()
} | {"images": {"array"}}


def find_header(lines: Sequence[str], is_table: bool) -> tuple[int, str] | None:
    """Return the header's place and its delimiter. Unless the file's name says so, it may be no table."""
    single = None  # a header of one cell, which may be a title above the real one
    for place, line in enumerate(lines[:_TITLE_LINES]):
        is_first = all(map(_PREAMBLE.match, lines[:place]))
        # In a table of one column, a comma needs no quotes.
        for delimiter in [each for each in "\t;," if each in line] or "\t":
            cells = line.split(delimiter)
            is_aligned = delimiter == "\t" or _has_rows(cells, lines[place + 1 :], delimiter)
            if not _is_header(cells, is_first, is_table or (is_aligned and len(cells) > 1)):
                continue
            if not (is_first or is_table):
                remedy = "remove the lines above it, or to draw it, write JSON Lines"
                raise InvalidArgument(f"line {place + 1} is a table's header: {remedy}")
            if sum(map(bool, cells)) > 1:
                return place, delimiter
            single = single or (place, delimiter)
    return single


def is_laid_out(lines: Sequence[str]) -> bool:
    """Markdown and PowerShell rule off a table's header."""
    return any(
        re.fullmatch(r"[ |:+]*---[- |:+]*", rule)
        and re.search(r"(?i)\bprompts?\b", header)
        and (re.search(r"-[ |:+]+-", rule) or letters(header) in INPUTS)
        for header, rule in pairwise(lines[:_TITLE_LINES])
    )


def _has_rows(cells: Sequence[str], below: Sequence[str], delimiter: str) -> bool:
    """Whether the line has a cell named prompt, and the next lines have as many cells."""
    unquoted = (re.sub(r'"[^"]*"', "", line) for line in below[:_TITLE_LINES] if line.strip())
    widths = {line.count(delimiter) + 1 for line in unquoted}
    return "prompt" in map(letters, cells) and widths == {len(cells)}


def _is_header(cells: Sequence[str], is_first: bool, is_table: bool) -> bool:
    """A plain prompt may have such words between commas too, so a header needs more evidence."""
    names = [letters(cell) for cell in cells]
    prompts = [INPUTS.get(name) == "text_input" for name in names]
    if any("{" in cell for cell in cells):
        return False
    if len(cells) == 1:
        is_named = names[0] == "caption" or (is_table and names[0] in OTHER_PROMPTS)
        return (prompts[0] and is_table) or (is_first and (prompts[0] or is_named))
    usual = [name in INPUTS or bool(_USUAL_COLUMN.fullmatch(name)) for name in names if name]
    if any(prompts):
        is_prose = any(cell.startswith(" ") for cell in cells)
        is_sure = is_table or (prompts[0] and not any(" " in cell.strip() for cell in cells))
        if is_table and (prompts[0] or not is_prose):
            return True
        return 2 * sum(usual) > len(usual) or (is_first and (is_sure or not is_prose))
    if is_table and len(usual) > 1 and all(usual) and any(name in OTHER_PROMPTS for name in names):
        return True
    if not (is_first and any(name in INPUTS or name in OTHER_PROMPTS or "prompt" in name for name in names)):
        return False
    is_sure = is_table or any(re.fullmatch(r'(?i)"?(seed|(\w+_)?id)"?', cell) for cell in cells)
    return all(usual) or (is_sure and not any(" " in cell for cell in cells))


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
    records = [record for record in records if any(record[1])]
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
        elif number == records[-1][0] and letters(filled.get(prompt, "")) in ("total", "grandtotal", "sum"):
            rows[number] = "it is a spreadsheet's row of totals: remove it"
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
        if name != "text_input" and text.lower() in ("na", "n/a", "nan", "null"):
            return None
        if "integer" in types:
            if name == "seed" and re.search(r"\d[eE][+-]?\d|\d{16}[.,]", text):
                raise ValueError("it may have been rounded; format the column as text")
            return milliseconds(text) if name.endswith("_ms") else whole_number(text)
    except ValueError as error:
        raise InvalidArgument(f"{name} is {quote(text)}: {error}") from None
    if "number" in types and not re.fullmatch(r"[1-9]\d*,\d{3}", text):
        return text.replace(",", ".")
    if name in PAIRS:
        parts = re.split(r"[,;]?\s+|;" if re.search(r"[\s;]", text) else ",", text.strip("[()] "))
        return [part.replace(",", ".") for part in parts]
    if "array" in types and re.match(r"""\[\s*["'\]]""", text):
        for read in json.loads, ast.literal_eval:  # pandas writes a list as Python does
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return read(text)
        raise InvalidArgument(f'{name} is {quote(text)}: must be a list, as in ["a", "b"], with / in paths')
    return text
