"""A batch's outputs, and `results.jsonl`, from which a second run knows what is done.

A record counts only while its file exists. Three rules keep a record from naming the wrong output, even if
a run is killed or the disk fills up. An output is written whole before its record is appended. A file that
moves is recorded under its new name first. A name is not reused while an old record has it.

An interleaved answer's file is its text. Its pictures lie beside that file, and move with it.
"""

import fcntl
import os
import re
import sys
from collections import ChainMap, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any

import msgspec

from triton_omni.api.errors import SetupError
from triton_omni.api.request import CACHE_SCOPE
from triton_omni.api.result import Result
from triton_omni.cli.batch.identity import ModelIdentity
from triton_omni.cli.batch.lines import Line
from triton_omni.cli.generate import latent_file, numbered
from triton_omni.runtime.files import append, write_atomically

_RESULTS = "results.jsonl"
_NAME = r"\d{6,}-[\w-]*\.(png|jpeg|webp|txt)"
_PICTURE = r"(\d{6,}-[\w-]*)(\.\d+\.(?:png|jpeg|webp))"  # of an interleaved answer


class Record(msgspec.Struct, omit_defaults=True):
    line: int
    file: Annotated[str, msgspec.Meta(pattern=rf"^{_NAME}\Z")] | None = None
    error: str | None = None
    text: str = ""
    info: dict[str, Any] = {}
    digest: str = ""
    bytes: int = 0
    model: dict[str, Any] | None = None  # older records, with a 16-digit fingerprint, name their settings
    texts: list[str] = []  # an interleaved answer's; picture n follows text n
    picture_bytes: list[int] = []


class Folder:
    def __init__(self, path: Path) -> None:
        self._path, self._replaced = path, path / "replaced"
        self._records: list[Record] = []

    def resume(self, lines: Sequence[Line], model: ModelIdentity) -> list[Line]:
        """Reuse each valid output, even from `replaced/` or another line number. Return the lines to run."""
        earlier, replaced = _read(self._path), _read(self._replaced)
        for draft in chain(self._path.glob(".*.partial"), self._replaced.glob(".*.partial")):
            if re.match(rf"\.({_NAME}|{_PICTURE}|results\.jsonl)\.", draft.name):
                draft.unlink()
        model.upgrade((record.info, record.model) for record in chain(earlier.values(), replaced.values()))
        self._records, wanted = [], {}
        for line in lines:
            record = earlier.get(name := _name(line))
            if record and record.digest == line.digest and _is_sound(self._path / name, record, model):
                self._records.append(earlier.pop(name))
            else:
                wanted[name] = line
        # An output may have taken hours, so none is deleted or overwritten, not even one without a record.
        self._set_aside(earlier | wanted, earlier, replaced)
        left = self._take_back(wanted, replaced, model)
        if replaced:
            _write(self._replaced, replaced.values())
        else:
            with suppress(OSError):  # the folder is missing, or holds files that have no record
                (self._replaced / _RESULTS).unlink(missing_ok=True)
                self._replaced.rmdir()
        return left

    def _set_aside(
        self, names: Iterable[str], earlier: dict[str, Record], replaced: dict[str, Record]
    ) -> None:
        moves: dict[str, str] = {}  # maps each new name to the old one
        pictures, taken = _pictures_in(self._path), ChainMap[str, Any](moves, _pictures_in(self._replaced))
        for name in names:
            if (self._path / name).is_file() or name in pictures:
                moves[new := _free_name(self._replaced, name, taken)] = name
                if name in earlier:
                    replaced[new] = msgspec.structs.replace(earlier[name], file=new)
        if moves or replaced:
            self._replaced.mkdir(exist_ok=True)
            _write(self._replaced, replaced.values())
        for new, name in moves.items():
            _move(self._path / name, self._replaced / new, pictures)

    def _take_back(
        self, wanted: dict[str, Line], replaced: dict[str, Record], model: ModelIdentity
    ) -> list[Line]:
        by_digest, left, moves = defaultdict(list), [], {}
        for name, record in replaced.items():
            if _is_sound(self._replaced / name, record, model):
                by_digest[record.digest].append(name)
        for name, line in reversed(wanted.items()):  # equal lines get the latest outputs, in order
            if by_digest[line.digest]:
                moves[old := by_digest[line.digest].pop()] = name
                self._records.append(msgspec.structs.replace(replaced.pop(old), line=line.number, file=name))
            else:
                left.append(line)
        self.sort()
        pictures = _pictures_in(self._replaced)
        for old, name in moves.items():
            _move(self._replaced / old, self._path / name, pictures)
        return left[::-1]

    def add(self, line: Line, pictures: list[bytes], result: Result) -> None:
        path, request = self._path / _name(line), line.request
        content = pictures[0] if request.modality == "image" else result.text.encode()
        inputs = {key: value for key, value in result.info["request"].items() if key not in CACHE_SCOPE}
        info = {**result.info, "request": inputs}
        record = Record(line.number, path.name, None, result.text, info, line.digest, len(content))
        files = latent_file(path, result)
        if request.interleaves:
            record.texts, record.picture_bytes = result.texts, [*map(len, pictures)]
            files |= zip(_picture_paths(path, record), pictures, strict=True)
        for each, data in {**files, path: content}.items():
            write_atomically(each, data)
        self._append(record)

    def add_error(self, number: int, error: str) -> None:
        self._append(Record(number, error=error))

    def sort(self) -> None:
        _write(self._path, sorted(self._records, key=lambda record: record.line))

    def _append(self, record: Record) -> None:
        append(self._path / _RESULTS, msgspec.json.encode(record) + b"\n")
        self._records.append(record)


@contextmanager
def open_folder(path: Path) -> Iterator[Folder]:
    """Lock the folder against other runs. The kernel releases the lock when the process ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = os.open(path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another batch is writing to {path}") from None
            except OSError:
                pass  # NFS cannot lock a folder
            yield Folder(path)
        finally:
            os.close(lock)
    except ConnectionError:
        raise
    except OSError as error:
        raise SetupError(f"cannot write {error.filename or path}: {error.strerror}") from None


def _read(folder: Path) -> dict[str, Record]:
    """Read the records whose output exists, keyed by the output's name."""
    path, records = folder / _RESULTS, []
    for number, row in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else (), 1):
        try:
            records.append(msgspec.json.decode(row, type=Record))
        except (ValueError, msgspec.DecodeError):
            was_cut = not row.endswith(b"\n") and b'{"line":'.startswith(row[:8])
            if row.strip() and not was_cut:
                remedy = "mend or remove it, or choose another --out"
                raise SetupError(f"line {number} of {path} is not a batch's; {remedy}") from None
    return {record.file: record for record in records if record.file and (folder / record.file).is_file()}


def _write(folder: Path, records: Iterable[Record]) -> None:
    path, content = folder / _RESULTS, msgspec.json.Encoder().encode_lines(records)
    if not path.exists() or path.read_bytes() != content:  # a finished batch needs no free space
        write_atomically(path, content)


def _picture_paths(file: Path, record: Record) -> list[Path]:
    numbers = range(1, len(record.picture_bytes) + 1)
    return [numbered(file.with_suffix(f".{record.info['request']['output_format']}"), n) for n in numbers]


def _pictures_in(folder: Path) -> dict[str, list[str]]:
    """List the endings of interleaved answers' pictures by the name of their text, which may be gone."""
    endings = defaultdict(list)
    for path in folder.glob("*.*.*"):
        if match := re.fullmatch(_PICTURE, path.name):
            endings[f"{match[1]}.txt"].append(match[2])
    return dict(endings)


def _is_sound(file: Path, record: Record, model: ModelIdentity) -> bool:
    if record.info.get("latent_shape", [0])[0] and not Path(f"{file}.npy").is_file():
        return False
    sizes = [path.is_file() and path.stat().st_size for path in (file, *_picture_paths(file, record))]
    return sizes == [record.bytes, *record.picture_bytes] and model.made(record.info)


def _move(old: Path, new: Path, pictures: dict[str, list[str]]) -> None:
    """Move an output. What lies beside it goes first, so that no other output inherits that."""
    for ending in (*pictures.get(old.name, ()), f"{old.suffix}.npy", old.suffix):
        with suppress(FileNotFoundError):
            old.with_name(old.stem + ending).replace(new.with_name(new.stem + ending))


def _free_name(folder: Path, name: str, taken: Container[str]) -> str:
    names = chain([name], (name.replace(".", f"-{number}.") for number in count(2)))
    return next(free for free in names if free not in taken and not (folder / free).exists())


def _name(line: Line) -> str:
    encoding = sys.getfilesystemencoding()
    start = line.request.text_input[:40].lower().encode(encoding, "replace").decode(encoding)
    words = re.findall(r"[^\W_]+", start)
    suffix = line.request.output_format if line.request.modality == "image" else "txt"
    return "-".join([f"{line.number:06d}", *words, line.digest[:8]]) + f".{suffix}"
