"""From what the user typed as the model, its base and its adapters to files on this machine."""

import logging
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from triton_omni.api.errors import SetupError, quote
from triton_omni.bagel import demo
from triton_omni.bagel.adapter_files import CONFIG_FILE
from triton_omni.bagel.checkpoint import Checkpoint, lacking_components, own_tensors
from triton_omni.bagel.components import VAE
from triton_omni.bagel.download import download
from triton_omni.bagel.provenance import notes
from triton_omni.bagel.weight_files import VAE_FILE, downloaded
from triton_omni.runtime.settings import Settings

_log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_ADAPTER_NAME = re.compile(r"\w[\w./:-]{0,127}", re.ASCII)
_EVERYTHING = ("*.json", "*.safetensors")


def open_checkpoint(settings: Settings, *, quiet: bool = False) -> Checkpoint:
    """`quiet` is for a process whose launcher has already said what comes from where."""
    checkpoint = Checkpoint(*_locate_all(settings))
    for note in () if quiet else notes(checkpoint):
        _log_once(*note)
    return checkpoint


def with_local_paths(settings: Settings) -> Settings:
    """Settings that mean the same files in any folder, and without the network."""
    model, base, merged, adapters = _locate_all(settings)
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


@cache
def _log_once(level: int, line: str) -> None:
    _log.log(level, "%s", line)


def _locate_all(settings: Settings) -> tuple[Path, Path | None, list[Path], dict[str, Path]]:
    """Adapters come first, so that a mistyped one costs no gigabytes."""
    if settings.base_model is not None and settings.model is None:
        raise SetupError("base_model supplies what --model lacks, but there is no --model")
    named = _by_name(settings.lora)
    adapters = {name: _locate("lora", text, CONFIG_FILE) for name, text in named.items()}
    merged = [_locate("merge_lora", text, CONFIG_FILE) for text in settings.merge_lora]
    if twice := [path for path in merged if merged.count(path) > 1]:
        raise SetupError(f"merge_lora names {twice[0]} more than once, which would double its strength")
    text = str(demo.CHECKPOINT) if settings.model is None else settings.model
    model = _locate("model", text, None if settings.base_model else "llm_config.json", settings.revision)
    base = None if settings.base_model is None else _locate_base(settings.base_model, model)
    return model, base, merged, adapters


def _by_name(items: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for item in items:
        name, _, path = map(str.strip, item.partition("="))
        if not (_ADAPTER_NAME.fullmatch(name) and path):
            raise SetupError(f"lora is {quote(item)}: must be NAME=PATH, with a name like my-style_2.1")
        if name in named:
            raise SetupError(f"lora names {name} more than once")
        named[name] = path
    return named


def _locate_base(text: str, model: Path) -> Path:
    """Most fine-tunes need none of the base's 29 GB."""
    lacking = lacking_components(own_tensors(model))
    base = _locate("base_model", text, "llm_config.json", patterns=("*.json", VAE_FILE))
    if not base.is_dir():
        raise SetupError(f"base_model {text} is a file; give the folder that holds it")
    if not lacking or (lacking == [VAE] and (base / VAE_FILE).exists()):
        return base
    return _locate("base_model", text, "llm_config.json")


def _locate(
    setting: str,
    text: str,
    telltale: str | None,
    revision: str | None = None,
    patterns: Sequence[str] = _EVERYTHING,
) -> Path:
    """The folder or file `text`, or the cached copy of that Hugging Face id, which must have `telltale`."""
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
        # A file in a snapshot is a link to a blob, which has neither its name nor its neighbours.
        return downloaded(path.parent.resolve() / path.name)
    if text.endswith((".safetensors", ".gguf")):
        raise SetupError(f"{setting} {text}: there is no such file")
    if not _HUB_ID.fullmatch(text):
        raise SetupError(f"{setting} {text!r} is neither a folder nor a Hugging Face id (owner/name)")
    return download(setting, text, revision, telltale, patterns)


def _refuse_cache_entry(setting: str, folder: Path) -> None:
    if (folder / "snapshots").is_dir() and not any(folder.glob("*.safetensors")):
        snapshot = max(folder.glob("snapshots/*"), key=os.path.getmtime, default=folder / "snapshots/COMMIT")
        raise SetupError(
            f"{setting} {folder} is an entry of the Hugging Face cache; "
            f"give its id (owner/name), or a snapshot such as {snapshot}"
        )
