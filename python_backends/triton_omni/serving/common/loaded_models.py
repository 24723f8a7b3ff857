"""Which process each of a server's models is, and what each stage has loaded.

The launcher tells a death from an unload by the first, and the coordinator a stale cache by the second.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from triton_omni.runtime.files import write_atomically


class LoadedModels:
    """Triton starts a model that is loaded again before it stops the old one, so the later process counts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, part: str) -> None:
        write_atomically(self._file(part), str(os.getpid()).encode())

    def remove(self, part: str) -> None:
        if self.pid(part) == os.getpid():
            self._file(part).unlink()

    def pid(self, part: str) -> int | None:
        with suppress(FileNotFoundError):
            return int(self._file(part).read_bytes())
        return None

    def set_identity(self, stage: str, identity: dict[str, str]) -> None:
        write_atomically(self._identity_file(stage), json.dumps(identity).encode())

    def has_identity(self, stage: str, identity: dict[str, str]) -> bool:
        with suppress(FileNotFoundError):
            return bool(json.loads(self._identity_file(stage).read_bytes()) == identity)
        return False

    def _file(self, part: str) -> Path:
        return self._folder / f"model-{part}.pid"

    def _identity_file(self, stage: str) -> Path:
        return self._folder / f"model-{stage}.json"
