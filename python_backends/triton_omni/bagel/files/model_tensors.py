"""Collects the tensors of a model and its base under BAGEL's names, and refuses any that would go unused."""

import re
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path

from triton_omni.api.errors import SetupError, quote
from triton_omni.bagel.files.components import (
    COMPONENTS,
    VAE,
    component_of,
    is_no_weight,
    lacking_components,
    stored_name,
)
from triton_omni.bagel.files.other_formats import WEIGHT_SUFFIXES, weights_in
from triton_omni.bagel.files.tensor_contents import first_difference
from triton_omni.bagel.files.unsupported import refuse_by_files, refuse_by_tensors
from triton_omni.bagel.files.weight_files import FLOAT_TYPES, VAE_FILE, Files, StoredTensor, transformer_files

_Tensors = dict[str, StoredTensor]
_NAMED_AT_MOST = 4


def find_tensors(path: Path, base: Path | None, files: Files) -> _Tensors:
    """Tensors that are no weights, and a second copy of the VAE, keep their keys. Nothing loads those."""
    tensors = _own_tensors(path, files, vae_elsewhere=bool(base and VAE_FILE in files.safetensors_in(base)))
    if base and (lacking := lacking_components(tensors)):
        if path.is_dir():
            _refuse_unread_weights(path, base, tensors, files)
        # Reading any other header than the VAE's would make its file be downloaded.
        only_the_vae = lacking == [VAE] and VAE_FILE in files.safetensors_in(base)
        spare = _own_tensors(base / VAE_FILE if only_the_vae else base, files)
        tensors |= {name: each for name, each in spare.items() if component_of(name) in lacking}
    copies = {name: meant for name in tensors if not component_of(name) and (meant := stored_name(name))}
    refuse_unused([tensors[name] for name, meant in copies.items() if meant not in tensors])
    served = {name: tensors[meant] for name, meant in copies.items()}
    if name := first_difference({name: tensors[name] for name in copies}, served):
        raise SetupError(
            f"{tensors[name].file} holds a VAE whose {quote(name, 160)} is not that of {served[name].file}; "
            f"move its tensors into an {VAE_FILE} beside it to serve them, or else remove them"
        )
    return tensors


def refuse_unused(tensors: Sequence[StoredTensor]) -> None:
    if tensors:
        keys = sorted(each.key for each in tensors if each.file == tensors[0].file)
        named = ", ".join(quote(key, 160) for key in keys[:_NAMED_AT_MOST])
        more = f" and {len(keys) - _NAMED_AT_MOST} more" if keys[_NAMED_AT_MOST:] else ""
        raise SetupError(
            f"{tensors[0].file} holds {named}{more}, for which BAGEL has no place; "
            "if only training needs such tensors, save the file without them"
        )


def _refuse_unread_weights(folder: Path, base: Path, tensors: _Tensors, files: Files) -> None:
    """The base must not supply a part that may be in a file of the model's own."""
    read, lacking = {tensor.file for tensor in tensors.values()}, lacking_components(tensors)
    beside = weights_in(folder, files, "[!.]*", WEIGHT_SUFFIXES)
    below = weights_in(folder, files, "[!.]*/[!.]*", (".safetensors",))
    for file in (each for each in beside + below if each not in read and each.parent != base):
        held = _parts_in(file, files)
        if part := next((each for each in lacking if each in held), None):
            home = folder / VAE_FILE if part == VAE else "one safetensors file with the others"
            raise SetupError(
                f"{file} would not be read, and the base would supply the {part}; to serve it, save its "
                f"tensors in {home}, or to leave it out, move it away or name the model's file with --model"
            )


def _parts_in(file: Path, files: Files) -> Container[str | None]:
    """A pickle is never opened, so its name decides."""
    if file.suffix == ".safetensors":
        keys: set[str] = set()
        with suppress(SetupError):  # as for a Git LFS pointer, which a clone leaves for an unwanted file
            keys = files.keys(file)
        is_adapter = any("lora" in key for key in keys)  # it may hold a copy of the base
        return set() if is_adapter else {component_of(stored_name(key) or "") for key in keys}
    converted = f"{file.stem.removeprefix('pytorch_')}.safetensors" in files.safetensors_in(file.parent)
    if converted or re.search("(?i)lora|adapter", file.name):
        return set()
    is_vae = re.search(r"(?i)\bv?ae\b", file.stem.replace("_", " "))
    return {VAE} if is_vae else set(COMPONENTS) - {VAE}


def _own_tensors(path: Path, files: Files, vae_elsewhere: bool = False) -> _Tensors:
    """Return the tensors of a folder, or those of one file and of the VAE beside it."""
    refuse_by_files(path, files)
    vae = (path if path.is_dir() else path.parent) / VAE_FILE
    has_vae = VAE_FILE in files.safetensors_in(vae.parent)
    tensors: _Tensors = {}
    for file in transformer_files(path, files):
        _add(tensors, _renamed(files.header(file), keep_vae=(has_vae or vae_elsewhere) and file != vae))
    refuse_by_tensors(path, tensors)
    if not any(map(component_of, tensors)):
        example = f", such as {min(tensors)}," if tensors else ""
        raise SetupError(f"{path} is not a BAGEL checkpoint: its tensors{example} have none of BAGEL's names")
    if has_vae and (path.is_dir() or VAE in lacking_components(tensors)):
        _add(tensors, _renamed(files.header(vae), keep_vae=False))
    refuse_unused([each for name, each in tensors.items() if not (stored_name(name) or is_no_weight(name))])
    return tensors


def _renamed(header: _Tensors, keep_vae: bool) -> _Tensors:
    """With `keep_vae`, a VAE that the trainer saved along with the rest keeps the trainer's names."""
    tensors: _Tensors = {}
    for key, tensor in sorted(header.items()):
        name = stored_name(key) or key
        name = key if keep_vae and component_of(name) == VAE else name
        if (other := tensors.setdefault(name, tensor)) is not tensor:
            raise SetupError(
                f"{tensor.file}: both {quote(other.key, 160)} and {quote(key, 160)} stand for {name}; "
                "save the file with only one of them"
            )
    return tensors


def _add(tensors: _Tensors, header: _Tensors) -> None:
    if twice := sorted(header.keys() & tensors.keys()):
        other, file = tensors[twice[0]].file, header[twice[0]].file
        is_quantised = any(header[name].dtype not in FLOAT_TYPES for name in twice)
        raise SetupError(
            f"{file.parent}: both {other.name} and {file.name} hold {twice[0]}; "
            f"choose one, as in --model {other if is_quantised else file}"
        )
    tensors |= header
