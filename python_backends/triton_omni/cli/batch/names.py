"""Names a batch's outputs, and keeps them apart and inside its folder."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Formatter

from triton_omni.api.errors import SetupError, quote
from triton_omni.api.request import Request
from triton_omni.cli.generate import FORMATS

RESULTS, REPLACED = "results.jsonl", "replaced"
PICTURE = re.compile(r"\A(.+)(\.\d+\.(?:png|jpeg|webp))\Z")  # of an interleaved answer
_KINDS = {**FORMATS, ".txt": "txt"}
_LONGEST = 225  # bytes; a file's name may have 255, and a draft's is longer than its output's


class Template:
    """`--name-template`. It does not use `str.format`, which reads attributes and pads text on the right."""

    def __init__(self, text: str) -> None:
        self._parts: list[tuple[str, str | None, int]] = []
        try:
            for literal, field, form, conversion in Formatter().parse(text):
                if conversion or not (width := re.fullmatch(r"(?:0>?(\d\d?))?d?", form or "")):
                    raise ValueError("a field may only be padded with zeros, as in {index:05}")
                self._parts.append((literal, field, int(width[1] or 0)))
        except ValueError as error:
            raise SetupError(f"--name-template is {quote(text)}: {error}") from None

    def fill(self, number: int, values: Mapping[str, object]) -> str:
        name = ""
        for literal, field, width in self._parts:
            name += literal
            if field is None:
                continue
            if field not in values:
                known = quote([key for key in values if not key.startswith("fields.")], 200)
                raise SetupError(f"--name-template has {quote(field)}, but line {number} has only {known}")
            value = values[field]
            if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
                value = int(value)
            # Without slashes all names are equally deep, so none can be another's folder.
            if not isinstance(value, str | int | float) or not re.fullmatch(r"[^/]+", str(value)):
                raise SetupError(
                    f"line {number}: {quote(field)} is {quote(value)}, which cannot be in a name"
                )
            name += str(value).rjust(width, "0")
        return name.removeprefix("./")


def default_name(number: int, request: Request, digest: str, sample: int) -> str:
    encoding = sys.getfilesystemencoding()
    start = request.text_input[:40].lower().encode(encoding, "replace").decode(encoding)
    parts = [f"{number:06d}", *re.findall(r"[^\W_]+", start), digest[:8], *([str(sample)] if sample else [])]
    return f"{'-'.join(parts)}.{_kind(request)}"


def split_suffix(name: str) -> tuple[str, str]:
    stem, dot, ending = name.rpartition(".")
    return stem, dot + ending


def format_of(name: str) -> str | None:
    return FORMATS.get(split_suffix(name)[1].lower())


def _kind(request: Request) -> str:
    return request.output_format if request.modality == "image" else "txt"


class Place:
    """The rules for a name in the output folder, whether a template or a record gives it."""

    def __init__(self, path: Path) -> None:
        self._path, self._folders = path, {""}

    def fault(self, name: str) -> str | None:
        if re.search(r"(^|/)[./]|[\\\x00-\x1f]", name):
            return "it must be a path inside --out, with / between its parts and no dot at the start of one"
        if not (format_of(name) or name.endswith(".txt")):
            return f"it must end in one of {', '.join(_KINDS)}"
        if name.partition("/")[0].casefold() in (RESULTS, REPLACED):
            return f"{RESULTS} and {REPLACED}/ are batch's own"
        for folder in parents(name):
            if folder in self._folders:
                break
            if (path := self._path / folder).is_symlink() or (path.exists() and not path.is_dir()):
                return f"{quote(folder)} is a link or a file, not a folder"
        self._folders.update(parents(name))
        return None

    def check(self, outputs: Iterable[tuple[int, str, Request]]) -> None:
        """Raise unless each line's output, and what lies beside it, has a name of its own."""
        owners: dict[str, int] = {}
        for number, name, request in outputs:
            key = unicodedata.normalize("NFC", name).casefold()  # as some disks compare names
            if fault := _length_fault(name) or self.fault(name):
                pass
            elif _KINDS[split_suffix(name)[1].lower()] != _kind(request):
                fault = f"its modality and output_format make a .{_kind(request)} file"
            elif os.path.isdir(f"{self._path}/{name}"):  # noqa: PTH112 (Path is slower)
                fault = "a folder has that name"
            elif key in owners:
                advice = "{sample}" if owners[key] == number else "{index}"
                fault = f"so would another, of line {owners[key]}; add {advice} to --name-template"
                fault += ", set apart from other numbers"
            if fault:
                raise SetupError(f"line {number}'s output would be named {quote(name, 120)}, but {fault}")
            owners[key] = number
        for name, number in owners.items():
            if (text := PICTURE.sub(r"\1.txt", name)) != name and text in owners:
                raise SetupError(f"lines {owners[text]} and {number} would both need {quote(name, 120)}")


def parents(name: str) -> list[str]:
    """The folders that hold `name`, from the innermost."""
    return [name[: slash.start()] for slash in re.finditer("/", name)][::-1]


def _length_fault(name: str) -> str | None:
    try:
        return f"it is longer than {_LONGEST} bytes" if len(os.fsencode(name)) > _LONGEST else None
    except UnicodeError:
        return "this locale cannot spell it"
