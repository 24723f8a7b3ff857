"""One server's private folder in /dev/shm: its KV store, and whatever else its processes share.

Each of its processes holds a lock on the folder, which the kernel drops however the process ends.
So a folder is a leftover exactly when nobody has locked it.
"""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from triton_omni.api.errors import SetupError

ENVIRONMENT_VARIABLE = "TRITON_OMNI_RUN"

_ROOT = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())
_NAME = re.compile(r"triton-omni-[0-9a-f]{16}")


class RunFolder:
    def __init__(self, run_id: str | None = None) -> None:
        """Join the folder of `run_id`, or make a new one."""
        self.id = run_id or secrets.token_hex(8)
        self.path = _ROOT / f"triton-omni-{self.id}"
        self.region_prefix = _region_prefix(self.path)
        self.startup_error = self.path / "startup-error"
        for leftover in _ROOT.iterdir():
            if _NAME.fullmatch(leftover.name) and leftover != self.path:
                _remove_if_unused(leftover)
        try:
            self._lock = _make_and_lock(self.path)
        except OSError as error:
            raise SetupError(f"cannot make {self.path}: {error.strerror}") from None

    @classmethod
    def of_model(cls, model: str, path: Path) -> "RunFolder":
        """Join a Triton model's folder. Without our launcher, the id is derived from Triton's process."""
        if f"triton-omni-{(run_id := os.environ.get(ENVIRONMENT_VARIABLE))}" in path.parts:
            return cls(run_id)
        started = Path(f"/proc/{os.getppid()}/stat").read_bytes().rpartition(b")")[2].split()[19]
        server = f"{Path('/proc/self/ns/pid').readlink()} {os.getppid()} {started!r}"
        deployment = model.rpartition("_")[0]  # two deployments in one server share nothing
        return cls(hashlib.sha256(f"{server} {deployment}".encode()).hexdigest()[:16])

    def control_socket(self, model: str) -> Path:
        return self.path / f"control-{model}"

    def secret(self) -> str:
        """Return a secret that this server's processes share, and that no client knows."""
        file, draft = self.path / "secret", self.path / f"secret-{os.getpid()}"
        draft.touch(0o600)
        draft.write_text(secrets.token_hex(16))
        with suppress(FileExistsError):
            file.hardlink_to(draft)  # the first process wins, and nobody sees half a file
        draft.unlink()
        return file.read_text()

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def store_bytes(self, wanted: int | None) -> int:
        """Return the KV store's budget, or raise if `wanted` does not fit."""
        free = self.free_bytes()
        if wanted is not None and wanted > free:
            raise SetupError(
                f"kv_store_bytes is {int(wanted)}, but {_ROOT} has only {free} bytes free; "
                "lower it, or enlarge /dev/shm (docker run --shm-size)"
            )
        return int(wanted or default_store_bytes())

    def close(self) -> None:
        """The last process to leave removes the folder."""
        os.close(self._lock)
        _remove_if_unused(self.path)


def default_store_bytes() -> int:
    """Leave room for Triton, whose tensors pass through the same file system."""
    return shutil.disk_usage(_ROOT).free // 2


def _region_prefix(folder: Path) -> str:
    """Triton's own regions cannot lie in the folder, so they are named after it."""
    return f"{folder.name}-region"


def _make_and_lock(path: Path) -> int:
    while True:  # another server's sweep can come between making and locking
        path.mkdir(0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            folder = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
            status = os.fstat(folder)
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise SetupError(f"{path} exists and is not private to this user")
            fcntl.flock(folder, fcntl.LOCK_SH)
            if path.exists() and os.path.samestat(status, path.stat()):
                return folder
            os.close(folder)


def _remove_if_unused(path: Path) -> None:
    with suppress(OSError):  # in use, already gone, or another user's
        folder = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(folder).st_uid == os.geteuid():
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for region in _ROOT.glob(f"{_region_prefix(path)}*"):
                    region.unlink(missing_ok=True)
                shutil.rmtree(path)
        finally:
            os.close(folder)
