"""Files that other processes, or later runs, read."""

import errno
import os
from pathlib import Path

from triton_omni.api.errors import SetupError


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        return (base if base.is_absolute() else Path.home() / ".cache") / "triton-omni"
    except RuntimeError:  # a container's user may be in no passwd file
        raise FileNotFoundError(errno.ENOENT, "this user has no home folder") from None
