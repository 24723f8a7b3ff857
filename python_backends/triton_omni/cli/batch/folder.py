"""A batch's outputs, and `results.jsonl`, from which a second run knows what is done.

A record counts only while its file exists. Three rules keep a record from naming the wrong output, even if
a run is killed or the disk fills up. An output is written whole before its record is appended. A file that
moves is recorded under its new name first. A name is not reused while an old record has it.

An interleaved answer's file is its text. Its pictures lie beside that file, and move with it.
"""

import fcntl
import logging
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import msgspec

from triton_omni.api.errors import SetupError, quote
from triton_omni.api.request import CACHE_SCOPE
from triton_omni.api.result import Result
from triton_omni.cli.batch.identity import ModelIdentity
from triton_omni.cli.batch.lines import Line
from triton_omni.cli.batch.names import PICTURE, REPLACED, RESULTS, Place, parents, split_suffix
from triton_omni.cli.generate import latent_file, numbered
from triton_omni.runtime.files import append, write_atomically

_log = logging.getLogger(__name__)

_DRAFT = re.compile(r"(?i)\..+\.(png|jpe?g|webp|txt|npy|jsonl)\.\d+\.partial")


class Record(msgspec.Struct, omit_defaults=True):
    line: int
    file: str | None = None
    error: str | None = None
    text: str = ""
    info: dict[str, Any] = {}
    digest: str = ""
    bytes: int = 0
    model: dict[str, Any] | None = None  # older records, with a 16-digit fingerprint, name their settings
    texts: list[str] = []  # an interleaved answer's; picture n follows text n
    picture_bytes: list[int] = []
    sample: int = 0
    fields: dict[str, Any] | None = None  # those of the row that are no inputs


class Folder:
    def __init__(self, path: Path) -> None:
        self._path, self._replaced = path, path / REPLACED
        self._records: list[Record] = []

    def resume(self, lines: Sequence[Line], model: ModelIdentity) -> list[Line]:
        """Reuse each valid output, even from `replaced/` or another line number. Return the lines to run."""
        earlier, replaced = _read(self._path), _read(self._replaced)
        pictures = _scan(self._path, [*earlier, *(line.name for line in lines)], earlier)
        model.upgrade((record.info, record.model) for record in chain(earlier.values(), replaced.values()))
        self._records, wanted = [], {}
        for line in lines:
            record = earlier.get(name := line.name)
            if record and record.digest == line.digest and _is_sound(self._path / name, record, model):
                self._records.append(_record_of(line, earlier.pop(name)))
            else:
                wanted[name] = line
        # An output may have taken hours, so none is deleted or overwritten, not even one without a record.
        self._refuse_to_move_sources(earlier | wanted, pictures, lines)
        moved = self._set_aside(earlier | wanted, earlier, replaced, pictures)
        left = self._take_back(wanted, replaced, model)
        if aside := sum(os.path.lexists(self._replaced / name) for name in moved):
            _log.warning("files that are not this run's outputs were moved to %s: %d", self._replaced, aside)
        for folder in sorted({folder for name in earlier for folder in parents(name)}, reverse=True):
            with suppress(OSError):  # it is not empty
                (self._path / folder).rmdir()
        if replaced:
            _write(self._replaced, replaced.values())
        else:
            with suppress(OSError):  # the folder is missing, or holds files that have no record
                (self._replaced / RESULTS).unlink(missing_ok=True)
                self._replaced.rmdir()
        return left

    def _refuse_to_move_sources(
        self, names: Iterable[str], pictures: dict[str, list[str]], lines: Sequence[Line]
    ) -> None:
        given = {file for line in lines for file in (*line.sources, line.mask) if isinstance(file, Path)}
        read = {str(path) for file in given for path in (file.resolve(), file.parent.resolve() / file.name)}
        root = self._path.resolve()
        for name in names:
            for each in name, *(split_suffix(name)[0] + ending for ending in pictures.get(name, ())):
                if f"{root}/{each}" in read:
                    raise SetupError(
                        f"{quote(each, 120)} is a source picture, but would be moved to {self._replaced} as "
                        "an old output or for a new one; choose another --out"
                    )

    def _set_aside(
        self,
        names: Iterable[str],
        earlier: dict[str, Record],
        replaced: dict[str, Record],
        pictures: dict[str, list[str]],
    ) -> Iterable[str]:
        """Return the new names."""
        moves: dict[str, str] = {}  # maps each new name to the old one
        taken = {path.name.partition(".")[0].casefold() for path in self._replaced.glob("*")}
        for name in names:
            if name in pictures or any(os.path.lexists(f"{self._path}/{name}{end}") for end in ("", ".npy")):
                moves[new := _take_free_name(name, taken)] = name
                if name in earlier:
                    replaced[new] = msgspec.structs.replace(earlier[name], file=new)
        if moves or replaced:
            self._replaced.mkdir(exist_ok=True)
            _write(self._replaced, replaced.values())
        for new, name in moves.items():
            _move(self._path / name, self._replaced / new, pictures.get(name, ()))
        return moves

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
                self._records.append(_record_of(line, replaced.pop(old)))
            else:
                left.append(line)
        self.sort()
        pictures = _scan(self._replaced, (), ())
        for old, name in moves.items():
            _move(self._replaced / old, self._path / name, pictures.get(old, ()))
        return left[::-1]

    def add(self, line: Line, pictures: list[bytes], result: Result) -> None:
        path, request = self._path / line.name, line.request
        content = pictures[0] if request.modality == "image" else result.text.encode()
        inputs = {key: value for key, value in result.info["request"].items() if key not in CACHE_SCOPE}
        info = {**result.info, "request": inputs}
        record = _record_of(line, Record(0, None, None, result.text, info, line.digest, len(content)))
        files = latent_file(path, result)
        if request.interleaves:
            record.texts, record.picture_bytes = result.texts, [*map(len, pictures)]
            files |= zip(_picture_paths(path, record), pictures, strict=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        for each, data in {**files, path: content}.items():
            write_atomically(each, data)
        self._append(record)

    def add_error(self, number: int, error: str, line: Line | None = None) -> None:
        sample, fields = (line.sample, line.fields) if line else (0, None)
        self._append(Record(number, error=error, sample=sample, fields=fields))

    def sort(self) -> None:
        _write(self._path, sorted(self._records, key=lambda record: (record.line, record.sample)))

    def _append(self, record: Record) -> None:
        append(self._path / RESULTS, msgspec.json.encode(record) + b"\n")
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
    path, records, place = folder / RESULTS, [], Place(folder)
    for number, row in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else (), 1):
        try:
            record = msgspec.json.decode(row, type=Record)
            if record.file is not None and place.fault(record.file):
                raise ValueError
            records.append(record)
        except (ValueError, msgspec.DecodeError):
            was_cut = not row.endswith(b"\n") and b'{"line":'.startswith(row[:8])
            if row.strip() and not was_cut:
                remedy = "mend or remove it, or choose another --out"
                raise SetupError(f"line {number} of {path} is not a batch's; {remedy}") from None
    return {record.file: record for record in records if record.file and (folder / record.file).is_file()}


def _write(folder: Path, records: Iterable[Record]) -> None:
    path, content = folder / RESULTS, msgspec.json.Encoder().encode_lines(records)
    if not path.exists() or path.read_bytes() != content:  # a finished batch needs no free space
        write_atomically(path, content)


def _picture_paths(file: Path, record: Record) -> list[Path]:
    numbers = range(1, len(record.picture_bytes) + 1)
    return [numbered(file.with_suffix(f".{record.info['request']['output_format']}"), n) for n in numbers]


def _record_of(line: Line, record: Record) -> Record:
    return msgspec.structs.replace(
        record, line=line.number, file=line.name, sample=line.sample, fields=line.fields
    )


def _scan(root: Path, names: Iterable[str], outputs: Container[str]) -> dict[str, list[str]]:
    """Remove the drafts that a killed run left beside `names`, and find interleaved answers' pictures there.

    Return the pictures' endings by the name of their text, which may be gone.
    """
    endings = defaultdict(list)
    for folder in {"", *(name[: name.rfind("/") + 1] for name in names)}:
        with suppress(FileNotFoundError):
            for path in (root / folder).iterdir():
                if _DRAFT.fullmatch(path.name):
                    path.unlink()
                elif (match := PICTURE.match(name := folder + path.name)) and name not in outputs:
                    endings[f"{match[1]}.txt"].append(match[2])
    return dict(endings)


def _is_sound(file: Path, record: Record, model: ModelIdentity) -> bool:
    if record.info.get("latent_shape", [0])[0] and not Path(f"{file}.npy").is_file():
        return False
    sizes = [path.is_file() and path.stat().st_size for path in (file, *_picture_paths(file, record))]
    return sizes == [record.bytes, *record.picture_bytes] and model.made(record.info)


def _move(old: Path, new: Path, pictures: Iterable[str]) -> None:
    """Move an output. What lies beside it goes first, so that no other output inherits that."""
    new.parent.mkdir(parents=True, exist_ok=True)
    moves = [(old.stem + ending, new.stem + ending) for ending in pictures]
    for source, target in *moves, (f"{old.name}.npy", f"{new.name}.npy"), (old.name, new.name):
        with suppress(FileNotFoundError):
            old.with_name(source).replace(new.with_name(target))


def _take_free_name(name: str, taken: set[str]) -> str:
    """Choose a name in `replaced/`. It has one dot, so that its stem tells which files go with it."""
    stem, suffix = split_suffix(name)
    stem = re.sub(r"[/.]", "-", stem)
    stems = chain([stem], (f"{stem}-{number}" for number in count(2)))
    free = next(each for each in stems if each.casefold() not in taken)
    taken.add(free.casefold())
    return free + suffix
