"""Files that other processes, or later runs, read."""

import ctypes
import errno
import io
import os
from pathlib import Path

from triton_omni.api.errors import SetupError

_MFD_CLOEXEC = 1


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def memory_file(name: str) -> io.FileIO:
    """An empty file in memory, which is freed when the last process closes it."""
    # A Python that was built for an old glibc, as conda-forge's is, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return io.FileIO(descriptor, "r+")


def path_of(file: io.FileIO) -> Path:
    """Where this user's other processes can open `file`, for as long as it is open here."""
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        return (base if base.is_absolute() else Path.home() / ".cache") / "triton-omni"
    except RuntimeError:  # a container's user may be in no passwd file
        raise FileNotFoundError(errno.ENOENT, "this user has no home folder") from None
