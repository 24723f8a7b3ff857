"""Turns the settings for the model, its base and its adapters into files on this machine."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from triton_omni.api.adapters import ADAPTER_NAME
from triton_omni.api.errors import SetupError, quote
from triton_omni.bagel import demo
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.download import HubFiles
from triton_omni.bagel.files.other_formats import refuse_other_formats
from triton_omni.bagel.files.provenance import log_provenance, warn_of_unread_files
from triton_omni.bagel.files.weight_files import LOCAL_FILES, downloaded
from triton_omni.settings import Settings

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(/[^/.][^/]*)*", re.ASCII)  # perhaps with a path inside

# A precheck runs before the download, and may raise. Its checkpoint knows all sizes, but cannot read tensors.
Precheck = Callable[[Checkpoint], None]


class _Paths(NamedTuple):
    model: Path
    base: Path | None
    merged: list[Path]
    adapters: dict[str, Path]


def open_checkpoint(
    settings: Settings, precheck: Precheck | None = None, *, quiet: bool = False
) -> Checkpoint:
    """Pass `quiet` if the launcher has already logged where the weights come from."""
    checkpoint = Checkpoint(*_fetch_all(settings, precheck))
    if not quiet:
        log_provenance(checkpoint)
    return checkpoint


def with_local_paths(settings: Settings, precheck: Precheck | None = None) -> Settings:
    """Download what is needed, and return settings in which every model and adapter is an absolute path."""
    model, base, merged, adapters = _fetch_all(settings, precheck)
    if awkward := [path for path in (*merged, *adapters.values()) if "," in str(path)]:
        raise SetupError(f"adapter {awkward[0]} has a comma in its path, which would split the list; move it")
    paths = {
        "model": None if model == demo.CHECKPOINT and not base else str(model),
        "revision": None,
        "base_model": base and str(base),
        "merge_lora": tuple(map(str, merged)),
        "lora": tuple(f"{name}={path}" for name, path in adapters.items()),
    }
    return settings.model_copy(update=paths)


def _fetch_all(settings: Settings, precheck: Precheck | None) -> _Paths:
    """Check all headers before anything is downloaded, and then fetch only the files that will be read."""
    files = HubFiles()
    paths = _locate_all(settings, files)
    if files.snapshots:
        try:
            outline = Checkpoint(*paths, files)
        except SetupError as refusal:
            raise SetupError(files.with_ids(str(refusal))) from None
        if precheck and any(snapshot.wanted for snapshot in files.snapshots):
            precheck(outline)
        files.download()
        left = files.safetensors_in(paths.model) - LOCAL_FILES.safetensors_in(paths.model)
        warn_of_unread_files(paths.model, left, files.with_ids(str(paths.model)))
    return paths


def _locate_all(settings: Settings, files: HubFiles) -> _Paths:
    if settings.base_model is not None and settings.model is None:
        raise SetupError("base_model supplies what --model lacks, but there is no --model")
    adapters = {name: _locate("lora", text, files) for name, text in _by_name(settings.lora).items()}
    merged = [_locate("merge_lora", text, files) for text in settings.merge_lora]
    if twice := [path for path in merged if merged.count(path) > 1]:
        raise SetupError(f"merge_lora names {twice[0]} more than once, which would double its strength")
    text = str(demo.CHECKPOINT) if settings.model is None else settings.model
    model = _locate("model", text, files, settings.revision)
    base = None if settings.base_model is None else _locate("base_model", settings.base_model, files)
    if base and not base.is_dir():
        refuse_other_formats(Path(str(settings.base_model)), files)
        raise SetupError(f"base_model {settings.base_model} is a file; give the folder that holds it")
    return _Paths(model, base, merged, adapters)


def _by_name(items: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for item in items:
        name, _, path = map(str.strip, item.partition("="))
        if not (ADAPTER_NAME.fullmatch(name) and path):
            raise SetupError(f"lora is {quote(item)}: must be NAME=PATH, with a name like my-style_2.1")
        if name in named:
            raise SetupError(f"lora names {name} more than once")
        named[name] = path
    return named


def _locate(setting: str, text: str, files: HubFiles, revision: str | None = None) -> Path:
    """Return the local path `text`, or the place in the cache of that Hugging Face id."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown ~user)
    if text and os.path.lexists(path):
        if revision is not None:
            kind = "folder" if path.is_dir() else "file"
            raise SetupError(f"revision applies to a Hugging Face id, but {text} is a {kind}")
        if path.is_dir():
            _refuse_cache_entry(setting, path.resolve())
            return path.resolve()
        if path.exists() and not path.is_file():
            raise SetupError(f"{setting} {text} is neither a folder nor a plain file")
        # The link itself is not resolved, as a blob in the cache has neither the file's name nor its folder.
        return downloaded(path.parent.resolve() / path.name)
    is_file = text.endswith((".safetensors", ".gguf"))
    # A missing path inside an existing local folder is a typing mistake, so the Hub is not asked for it.
    if _HUB_ID.fullmatch(text) and not (Path(*path.parts[:2]).is_dir() if path.parts[2:] else is_file):
        return files.add(setting, text, revision)
    if is_file:
        raise SetupError(f"{setting} {text}: there is no such file")
    raise SetupError(f"{setting} {text!r} is neither a folder nor a Hugging Face id (owner/name)")


def _refuse_cache_entry(setting: str, folder: Path) -> None:
    if (folder / "snapshots").is_dir() and not any(folder.glob("*.safetensors")):
        snapshot = max(folder.glob("snapshots/*"), key=os.path.getmtime, default=folder / "snapshots/COMMIT")
        raise SetupError(
            f"{setting} {folder} is an entry of the Hugging Face cache; "
            f"give its id (owner/name), or a snapshot such as {snapshot}"
        )
