"""Writes an export into a hidden folder first, so that its files appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from triton_omni.api.errors import SetupError

_DRAFT = ".unfinished-export-"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder. If the block ends well, its entries replace those of their names in `folder`."""
    draft = folder / f"{_DRAFT}{secrets.token_hex(8)}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(f"{_DRAFT}*"):  # left by an export that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        (draft / "new").mkdir(parents=True)
        (draft / "old").mkdir()
        yield draft / "new"
        for path in (draft / "new").rglob("*"):
            _flush(path)
        # All old entries are moved away first, so that two exports never mix. New folders arrive last.
        names = [entry.name for entry in sorted((draft / "new").iterdir(), key=Path.is_dir)]
        for name in reversed(names):
            if os.path.lexists(folder / name):
                (folder / name).rename(draft / "old" / name)
        for name in names:
            (draft / "new" / name).rename(folder / name)
    except OSError as error:
        raise SetupError(f"cannot export to {folder}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _flush(path: Path) -> None:
    """Sync a file to disk, so that a power cut cannot leave unwritten bytes under a final name."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
