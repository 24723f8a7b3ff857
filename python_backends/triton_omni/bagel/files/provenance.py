"""Log lines that say which file each component came from, and which files are unused."""

import logging
from functools import cache
from pathlib import Path

from triton_omni.api.adapters import WEIGHTS_FILE
from triton_omni.bagel.files.checkpoint import CONFIG_FILES, Checkpoint
from triton_omni.bagel.files.components import COMPONENTS, component_of, lacking_components
from triton_omni.bagel.files.other_formats import weights_in
from triton_omni.bagel.files.weight_files import EMA_FILE, LOCAL_FILES, VAE_FILE

_log = logging.getLogger(__name__)
# A process may open its checkpoint several times, but logs each line once.
_inform, _warn = cache(_log.info), cache(_log.warning)


def log_provenance(checkpoint: Checkpoint) -> None:
    path, tensors = checkpoint.path, checkpoint.tensors
    uses = [("merging an adapter", adapter) for adapter in checkpoint.merged]
    uses += [(f"adapter {name}", adapter) for name, adapter in checkpoint.adapters.items()]
    if checkpoint.base or path != checkpoint.folder:
        _inform(_origins(checkpoint))
    for part in lacking_components(tensors):
        _warn(f"{path} has no {part}, so it cannot draw; give --base-model")
    if path.is_dir():
        # verl leaves the base's weights at the top, and what it trained in a subfolder.
        present = {*path.glob("[!.]*.safetensors"), *path.glob(f"*/{WEIGHTS_FILE}")}
        read = {tensor.file for tensor in tensors.values()} | {adapter.file for _, adapter in uses}
        warn_of_unread_files(path, {str(file.relative_to(path)) for file in present - read}, str(path))
        for file in weights_in(path, LOCAL_FILES, "*")[:1]:
            _warn(f"serving the safetensors of {path}, not {file.name}, which would have to be converted")
    for use, adapter in uses:
        _inform(f"{use} from {adapter.file}, which changes {len(adapter.factors)} weights")
        if count := len(adapter.base_tensors):
            unread = f"{adapter.file} also holds {count} tensors of the model that it was trained on"
            _warn(f"{unread}; they are not read, and those of {path} are")


def _origins(checkpoint: Checkpoint) -> str:
    files: dict[str | None, set[Path]] = {}
    for name, tensor in checkpoint.tensors.items():
        files.setdefault(component_of(name), set()).add(tensor.file)
    origins: dict[Path, list[str]] = {}
    for part in filter(files.__contains__, COMPONENTS):
        first, *others = sorted(files[part])
        origins.setdefault(first.parent if others else first, []).append(part)
    for file in *map(checkpoint.file, CONFIG_FILES), *checkpoint.tokenizer.sources:
        origins.setdefault(file.parent, []).append(file.name)
    return "; ".join(f"{', '.join(parts)} from {origin}" for origin, parts in origins.items())


def warn_of_unread_files(path: Path, unread: set[str], shown_as: str) -> None:
    """`shown_as` is how the user would give `path`, which may be a Hugging Face id."""
    others = unread - {VAE_FILE}
    served = EMA_FILE if (path / EMA_FILE).exists() else "the indexed weights"
    if shards := {name for name in others if "-of-" in name}:
        _warn(f"serving {served}, not shards such as {min(shards)}; to choose those, give them a folder")
    for name in sorted(others - shards):
        flag = "--merge-lora" if "adapter" in name or "lora" in name.lower() else "--model"
        _warn(f"serving {served}, not {name}; to choose that, give {flag} {shown_as}/{name}")
