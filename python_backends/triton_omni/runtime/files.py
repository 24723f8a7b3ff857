"""Writes the files that other processes, or later runs, read."""

import ctypes
import errno
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from triton_omni.api.errors import SetupError

_MFD_CLOEXEC = 1


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with _writing(path):
            draft.write_bytes(content)
            draft.replace(path)
    except SetupError:
        with suppress(OSError):
            draft.unlink()
        raise


def append(path: Path, content: bytes) -> None:
    """Append all of `content`, or leave the file as it was."""
    with _appended(path, content):
        pass


def write_in_place(files: Mapping[Path, bytes]) -> None:
    """Write to paths that a user names. They may be links, pipes or mount points, so they cannot be replaced.

    Every file grows to its new size before any is overwritten, so a full disk leaves them as they were.
    """
    with ExitStack() as grown:
        for path, content in files.items():
            if path.is_file() or not path.exists():
                size = path.stat().st_size if path.exists() else 0
                grown.enter_context(_appended(path, content[size:]))
    for path, content in files.items():
        with _writing(path), os.fdopen(os.open(path, os.O_WRONLY), "wb") as file:  # which truncates nothing
            file.write(content)
            if path.is_file():
                file.truncate()


@contextmanager
def _appended(path: Path, content: bytes) -> Iterator[None]:
    """Append `content`, and undo that if the write or the block fails."""
    size = path.stat().st_size if path.exists() else None
    try:
        with _writing(path), path.open("ab") as file:
            file.write(content)
        yield
    except BaseException:
        with suppress(OSError):
            if size is None:
                (path.resolve() if path.is_symlink() else path).unlink()
            else:
                os.truncate(path, size)
        raise


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def memory_file(name: str) -> io.FileIO:
    """Create an empty file in memory, which is freed when the last process closes it."""
    # A Python that was built for an old glibc, as conda-forge's is, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return io.FileIO(descriptor, "r+")


def path_of(file: io.FileIO) -> Path:
    """Return a path at which this user's other processes can open `file` while it is open here."""
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        return (base if base.is_absolute() else Path.home() / ".cache") / "triton-omni"
    except RuntimeError:  # a container's user may be in no passwd file
        raise FileNotFoundError(errno.ENOENT, "this user has no home folder") from None
