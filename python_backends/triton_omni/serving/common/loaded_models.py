"""The state of one server's models, which its processes share through files in the run folder."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from triton_omni.api.errors import SetupError
from triton_omni.runtime.files import write_atomically
from triton_omni.settings.triton_args import TritonArgs, read_triton_args


class LoadedModels:
    """Each model's process id, which tells a death from an unload, and the weights that each stage holds.

    On a reload, Triton starts the new process before it stops the old one, so the later process counts.
    """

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


class DrainMark:
    """Passes the news of a drain to the model that answers Triton's `is_ready`.

    Triton also asks `is_ready` before every BLS call, and refuses the call if the answer is no. So the models
    whose polls and jobs a drain still needs must not have that method. Triton 2.51 never calls it.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "draining"

    def set(self) -> None:
        with suppress(OSError):  # a full /dev/shm must not stop the drain
            self._path.touch()

    def is_set(self) -> bool:
        return self._path.exists()


def servers_args() -> TritonArgs:
    return read_triton_args(psutil.Process(os.getppid()).cmdline()[1:])


def require_loaded(deployment: str, parts: Sequence[str], loaded: LoadedModels) -> None:
    """Refuse to load a model before the `parts` that it calls. Triton knows only an ensemble's own steps."""
    args = servers_args()
    if args.model_control_mode.lower() != "explicit":
        return
    missing, how = [f"{deployment}_{part}" for part in parts if not loaded.pid(part)], "first"
    if not _server_listens():  # Triton is starting, and loads the models of --load-model in parallel
        asked = {f"{name}_coordinator" if name == deployment else name for name in args.load_model}
        missing, how = [model for model in missing if not asked & {model, "*"}], "too, with --load-model"
    if missing:
        raise SetupError(f"it calls other models; load {' and '.join(missing)} {how}")


def _server_listens() -> bool:
    return any(each.status == psutil.CONN_LISTEN for each in psutil.Process(os.getppid()).net_connections())
