"""An adapter as a caller gives it: a name, the bytes of a safetensors file, and PEFT's config."""

import json
import os
import re
from collections.abc import Mapping
from enum import Enum
from pathlib import Path

from triton_omni.api.errors import InvalidArgument, quote

ADAPTER_NAME = re.compile(r"\w[\w./:-]{0,127}", re.ASCII)
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# Where LLaVA's and diffusers' trainers save what they trained besides the LoRA.
TRAINED_BESIDE = ("non_lora_*", "mm_projector.*", "learned_embeds*", "*_emb.safetensors")
UPLOADS_ARE_OFF = "adapters cannot change while serving, as max_adapter_bytes is not set"

AdapterSource = bytes | bytearray | memoryview | str | os.PathLike[str]


def checked_adapter_name(name: object) -> str:
    if not (isinstance(name, str) and ADAPTER_NAME.fullmatch(name)):
        raise InvalidArgument(f"the adapter's name is {quote(name)}: must be a name like my-style_2.1")
    return name


def check_upload_size(size: int, limit: int | None) -> None:
    if not limit:
        raise InvalidArgument(UPLOADS_ARE_OFF)
    if size > limit:
        raise InvalidArgument(f"the adapter has {size} bytes: the limit, max_adapter_bytes, is {int(limit)}")


def read_adapter(source: AdapterSource, config: Mapping[str, object] | None) -> tuple[bytes, bytes]:
    """Return the file and its config in JSON, which may be empty. A path is read here, by the caller."""
    if isinstance(source, bytes | bytearray | memoryview):
        file, beside = bytes(source), b""
    elif isinstance(source, str | os.PathLike):
        file, beside = _read_files(Path(source).expanduser(), with_config=config is None)
    else:
        kind = type(source).__name__
        raise InvalidArgument(
            f"the adapter is a {kind}: must be a path, or what safetensors.torch.save gives"
        )
    if not file:
        raise InvalidArgument("the adapter's file is empty")
    return file, beside if config is None else _as_json(config)


def _read_files(path: Path, *, with_config: bool) -> tuple[bytes, bytes]:
    try:
        file = path / WEIGHTS_FILE if path.is_dir() else path
        config = file.with_name(CONFIG_FILE)
        for other in (
            each for pattern in TRAINED_BESIDE for each in file.parent.glob(pattern) if each != file
        ):
            raise InvalidArgument(f"{other} would not be sent; if it is no part of the adapter, move it away")
        has_config = with_config and os.path.lexists(config)
        if has_config and file.name != WEIGHTS_FILE:
            advice = "give this one's as config, or {} if its file has the alpha"
            raise InvalidArgument(f"{config} may be another adapter's; {advice}")
        return file.read_bytes(), (config.read_bytes() or b" ") if has_config else b""
    except OSError as error:
        raise InvalidArgument(f"cannot read {error.filename}: {error.strerror}") from None


def _as_json(config: Mapping[str, object]) -> bytes:
    def plain(value: object) -> object:  # PEFT's `to_dict` leaves sets and enums
        if isinstance(value, set | frozenset):
            return sorted(value)
        if isinstance(value, Enum):
            return value.value
        raise TypeError(f"it holds a {type(value).__name__}")

    if not isinstance(config, Mapping):
        raise InvalidArgument(
            'config must be a dict, such as {"lora_alpha": 128} or PEFT\'s config.to_dict()'
        )
    try:
        return json.dumps(dict(config), default=plain).encode()
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"config cannot be written as JSON: {error}") from None
