"""Downloads from Hugging Face into its usual cache. Weights are fetched only after they have been chosen."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub  # which loads its parts only when they are used
import psutil

from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.other_formats import OTHER_SUFFIXES
from triton_omni.bagel.files.weight_files import NOT_DOWNLOADED, TOKENIZER_FOLDER, Files, StoredTensor
from triton_omni.runtime.files import write_atomically
from triton_omni.runtime.sigterm import exiting_at_once_on_sigterm

# Newer versions of huggingface_hub never resume such a file. Older ones write and resume `ETAG.incomplete`.
_UNIQUE_PARTIAL = re.compile(r"\w+\.\w+\.incomplete")


@dataclass
class _Snapshot:
    """One commit of a repository. Its `folder` in the cache has the commit's name."""

    repository: str
    revision: str  # the branch, tag or commit that the user gave
    folder: Path
    listed: set[Path]  # its files and folders
    why_unlisted: str | None
    wanted: set[str] = field(default_factory=set)

    def header(self, path: Path) -> Any:
        name = str(path.relative_to(self.folder))
        with _calling_the_hub(f"{self.repository}/{name} cannot be had", self.why_unlisted):
            return huggingface_hub.HfApi().parse_safetensors_file_metadata(
                self.repository, name, revision=self.folder.name
            )


class HubFiles(Files):
    """Local files, and those that a repository lists. A file is downloaded only if its header was read."""

    def __init__(self) -> None:
        self.snapshots: list[_Snapshot] = []
        self._metadata: dict[Path, dict[str, str]] = {}  # of the headers that came from the Hub

    def add(self, setting: str, text: str, revision: str | None) -> Path:
        """Fetch the text files of `owner/name`, or of a path inside it, and return its place in the cache."""
        owner, name, *parts = text.split("/")
        repository, inside = f"{owner}/{name}", Path(*parts)
        names, commit, why_unlisted = _list(repository, revision)
        is_folder = any(each.startswith(f"{inside}/") for each in names)
        is_file = inside.suffix in (".safetensors", ".gguf", *OTHER_SUFFIXES) and not is_folder
        folder = inside.parent if is_file else inside
        beside = [each for each in names if Path(each).parent in (folder, folder / TOKENIZER_FOLDER)]
        small = [each for each in beside if each.endswith(".json") or Path(each).name == "merges.txt"]
        failure = f"{setting} {text} is not a {'file' if is_file else 'folder'}, and cannot be had"
        with _calling_the_hub(failure, why_unlisted):
            root = Path(
                huggingface_hub.snapshot_download(
                    repository,
                    revision=commit or revision,
                    allow_patterns=[glob.escape(each) for each in small],
                    local_files_only=why_unlisted is not None,
                )
            )
            if why_unlisted:
                names = _recall(root)
            else:  # an offline start would otherwise assume that the cached files are all
                _update_cache(_listing_of(root), json.dumps(names).encode())
            listed = {root / part for each in map(Path, names) for part in (each, *each.parents)}
            if (path := root / inside) not in listed and not path.exists():
                raise FileNotFoundError(f"{repository} has no {inside}")
            (root / folder).mkdir(parents=True, exist_ok=True)  # there may be no JSON file to make it
        self.snapshots.append(_Snapshot(repository, revision or "main", root, listed, why_unlisted))
        return path

    def glob(self, folder: Path, pattern: str) -> set[Path]:
        depth = pattern.count("/")
        listed = (path for each in self.snapshots for path in each.listed if folder in path.parents)
        matching = {path for path in listed if path.parents[depth] == folder and path.match(pattern)}
        return super().glob(folder, pattern) | matching

    def header(self, path: Path) -> dict[str, StoredTensor]:
        if not (snapshot := self._yet_to_supply(path)):
            return super().header(path)
        found = snapshot.header(path)
        snapshot.wanted.add(str(path.relative_to(snapshot.folder)))
        self._metadata[path] = found.metadata or {}
        return {
            key: StoredTensor(path, NOT_DOWNLOADED, tensor.dtype, tuple(tensor.shape), range(0), key)
            for key, tensor in found.tensors.items()
        }

    def keys(self, path: Path) -> set[str]:
        snapshot = self._yet_to_supply(path)
        return set(snapshot.header(path).tensors) if snapshot else super().keys(path)

    def _yet_to_supply(self, path: Path) -> _Snapshot | None:
        return next((each for each in self.snapshots if path in each.listed and not path.exists()), None)

    def metadata(self, path: Path) -> dict[str, str]:
        return self._metadata[path] if path in self._metadata else super().metadata(path)

    def download(self) -> None:
        for snapshot in (each for each in self.snapshots if each.wanted):
            patterns = [glob.escape(name) for name in sorted(snapshot.wanted)]
            with _calling_the_hub(f"the weights of {snapshot.repository} cannot be had"):
                huggingface_hub.snapshot_download(
                    snapshot.repository, revision=snapshot.folder.name, allow_patterns=patterns
                )
        # Offline starts follow the cache's ref, so it is moved only after the weights have come.
        for snapshot in self.snapshots:
            if snapshot.revision != (commit := snapshot.folder.name):
                _update_cache(snapshot.folder.parents[1] / "refs" / snapshot.revision, commit.encode())

    def with_ids(self, message: str) -> str:
        """Replace cache paths in `message` by repository ids, as those files may not be downloaded yet."""
        for snapshot in (each for each in self.snapshots if each.listed):
            message = message.replace(str(snapshot.folder), snapshot.repository)
        return message


def in_its_repository(path: Path) -> bool:
    """Whether `path` is in the cache's snapshot of a repository that has that file, downloaded or not."""
    roots = (each for each in path.parents if each.parent.name == "snapshots")
    return any(str(path.relative_to(root)) in _recall(root) for root in roots)


def _list(repository: str, revision: str | None) -> tuple[list[str], str | None, str | None]:
    """Return the files and their commit, or the reason for a failure, after which the cache may serve."""
    from huggingface_hub import constants, model_info

    if constants.HF_HUB_OFFLINE:
        return [], None, "it is not in the cache, and HF_HUB_OFFLINE is set"
    try:
        info = model_info(repository, revision=revision)  # `list_repo_files` may retry an outage for 20 s
    except Exception as error:
        return [], None, _first_line(error)
    return [file.rfilename for file in info.siblings or ()], info.sha, None


def _update_cache(file: Path, content: bytes) -> None:
    with suppress(OSError, SetupError):  # a complete cache may be read-only
        if not (file.is_file() and file.read_bytes() == content):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content)


def _listing_of(folder: Path) -> Path:
    return folder.parents[1] / "triton-omni-listings" / folder.name


def _recall(folder: Path) -> list[str]:
    """Return the saved list of files, which is empty if another program filled the cache."""
    with suppress(OSError, ValueError):
        return list(json.loads(_listing_of(folder).read_text()))
    return []


@contextmanager
def _calling_the_hub(failure: str, reason: str | None = None) -> Iterator[None]:
    try:
        with exiting_at_once_on_sigterm(_remove_partial_files):
            yield
    except Exception as error:  # the hub's errors, and its HTTP client's, share no base class
        raise SetupError(f"{failure} from Hugging Face: {reason or _first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _remove_partial_files() -> None:
    """Delete unfinished downloads. huggingface_hub does that only after an exception, not on SIGTERM."""
    for path in (Path(file.path) for file in psutil.Process().open_files()):
        if _UNIQUE_PARTIAL.fullmatch(path.name):
            path.unlink(missing_ok=True)
