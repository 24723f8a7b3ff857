"""A batch's outputs, and `results.jsonl`, from which a second run knows what is done.

An output is written whole before its record is appended, and its name has its request's digest. So wherever
a run is killed, no record names a file of another request.
"""

import fcntl
import io
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from triton_omni.api.errors import SetupError
from triton_omni.api.result import Result
from triton_omni.cli.batch.lines import Line
from triton_omni.runtime.files import write_atomically

_RESULTS = "results.jsonl"
_NAME = r"\d{6,}-[\w-]*\.(png|jpeg|webp|txt)"


class Record(msgspec.Struct, omit_defaults=True):
    line: int
    file: Annotated[str, msgspec.Meta(pattern=rf"^{_NAME}\Z")] | None = None
    error: str | None = None
    text: str = ""
    info: dict[str, Any] = {}
    digest: str = ""
    bytes: int = 0
    model: dict[str, Any] | None = None  # a private server's settings


class Folder:
    def __init__(self, path: Path, model: dict[str, Any] | None) -> None:
        self._path, self._replaced, self._model = path, path / "replaced", model
        self._records: list[Record] = []

    def resume(self, lines: Sequence[Line]) -> list[Line]:
        """Keep each output that is still right, wherever it or its line has moved. Return the other lines."""
        earlier, replaced = _read(self._path), _read(self._replaced)
        for draft in self._path.glob(".*.partial"):
            if re.match(rf"\.({_NAME}|results\.jsonl)\.", draft.name):
                draft.unlink()
        self._records, wanted = [], {}
        for line in lines:
            record = earlier.get(name := _name(line))
            if record and record.digest == line.digest and self._is_sound(self._path / name, record):
                self._records.append(earlier.pop(name))
            else:
                wanted[name] = line
        spare = [name for name, record in replaced.items() if record.model == self._model]
        # An output may have taken hours, so none is deleted or overwritten, not even one without a record.
        for name in earlier | wanted:
            if (self._path / name).is_file():
                _move(self._path / name, self._replaced / (new := _free_name(self._replaced, name)))
                if name in earlier:
                    replaced[new] = msgspec.structs.replace(earlier[name], file=new)
                    spare.append(new)
        left = self._take_back(wanted, spare, replaced)
        self.sort()
        if replaced:
            _write(self._replaced, replaced.values())
        else:
            with suppress(OSError):  # it is not there, or has files without a record
                (self._replaced / _RESULTS).unlink(missing_ok=True)
                self._replaced.rmdir()
        return left

    def _take_back(
        self, wanted: dict[str, Line], spare: list[str], replaced: dict[str, Record]
    ) -> list[Line]:
        by_digest, left = defaultdict(list), []
        for name in dict.fromkeys(spare):
            if self._is_sound(self._replaced / name, replaced[name]):
                by_digest[replaced[name].digest].append(name)
        for name, line in reversed(wanted.items()):  # so the latest are taken, in their order
            if by_digest[line.digest]:
                _move(self._replaced / (old := by_digest[line.digest].pop()), self._path / name)
                self._records.append(msgspec.structs.replace(replaced.pop(old), line=line.number, file=name))
            else:
                left.append(line)
        return left[::-1]

    def add(self, line: Line, content: bytes, result: Result) -> None:
        name = _name(line)
        if len(result.latent):
            np.save(latent := io.BytesIO(), result.latent)
            write_atomically(self._path / f"{name}.npy", latent.getvalue())
        write_atomically(self._path / name, content)
        inputs = {key: value for key, value in result.info["request"].items() if key != "cache_salt"}
        info = {**result.info, "request": inputs}
        self._append(
            Record(line.number, name, None, result.text, info, line.digest, len(content), self._model)
        )

    def add_error(self, number: int, error: str) -> None:
        self._append(Record(number, error=error))

    def sort(self) -> None:
        _write(self._path, sorted(self._records, key=lambda record: record.line))

    def _append(self, record: Record) -> None:
        self._records.append(record)
        with (self._path / _RESULTS).open("ab") as results:
            results.write(msgspec.json.encode(record) + b"\n")

    def _is_sound(self, file: Path, record: Record) -> bool:
        if self._model and record.model and self._model != record.model:
            return False
        if record.info.get("latent_shape", [0])[0] and not Path(f"{file}.npy").is_file():
            return False
        return file.is_file() and file.stat().st_size == record.bytes


@contextmanager
def open_folder(path: Path, model: dict[str, Any] | None) -> Iterator[Folder]:
    """One run at a time. The lock ends with its process, however that ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = os.open(path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another batch is writing to {path}") from None
            except OSError:
                pass  # NFS locks no folder
            yield Folder(path, model)
        finally:
            os.close(lock)
    except ConnectionError:
        raise
    except OSError as error:
        raise SetupError(f"cannot write {error.filename or path}: {error.strerror}") from None


def _read(folder: Path) -> dict[str, Record]:
    """The records of outputs, by their files' names."""
    path, records = folder / _RESULTS, []
    for number, row in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else (), 1):
        try:
            records.append(msgspec.json.decode(row, type=Record))
        except (ValueError, msgspec.DecodeError):
            was_cut = not row.endswith(b"\n") and b'{"line":'.startswith(row[:8])
            if row.strip() and not was_cut:
                remedy = "mend or remove it, or choose another --out"
                raise SetupError(f"line {number} of {path} is not a batch's; {remedy}") from None
    return {record.file: record for record in records if record.file}


def _write(folder: Path, records: Iterable[Record]) -> None:
    write_atomically(folder / _RESULTS, msgspec.json.Encoder().encode_lines(records))


def _move(old: Path, new: Path) -> None:
    new.parent.mkdir(exist_ok=True)
    old.replace(new)
    with suppress(FileNotFoundError):
        Path(f"{old}.npy").replace(f"{new}.npy")


def _free_name(folder: Path, name: str) -> str:
    names = chain([name], (name.replace(".", f"-{number}.") for number in count(2)))
    return next(free for free in names if not (folder / free).exists())


def _name(line: Line) -> str:
    encoding = sys.getfilesystemencoding()
    start = line.request.text_input[:40].lower().encode(encoding, "replace").decode(encoding)
    words = re.findall(r"[^\W_]+", start)
    suffix = line.request.output_format if line.request.modality == "image" else "txt"
    return "-".join([f"{line.number:06d}", *words, line.digest[:8]]) + f".{suffix}"
