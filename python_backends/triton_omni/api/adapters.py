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
    if not isinstance(config, Mapping | None):
        raise InvalidArgument(
            'config must be a dict, such as {"lora_alpha": 128} or PEFT\'s config.to_dict()'
        )
    if isinstance(source, bytes | bytearray | memoryview):
        file, beside = bytes(source), dict[str, object]()
    elif isinstance(source, str | os.PathLike):
        file, beside = _read_files(Path(source).expanduser(), has_config=config is not None)
    else:
        kind = type(source).__name__
        raise InvalidArgument(
            f"the adapter is a {kind}: must be a path, or what safetensors.torch.save gives"
        )
    if not file:
        raise InvalidArgument("the adapter's file is empty")
    try:
        values = {**beside, **(config or {})}
        return file, json.dumps(values, default=_plain).encode() if values else b""
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"config cannot be written as JSON: {error}") from None


def _read_files(path: Path, *, has_config: bool) -> tuple[bytes, dict[str, object]]:
    file = path / WEIGHTS_FILE if path.is_dir() else path
    beside = file.parent / CONFIG_FILE
    if file.suffix != ".safetensors":
        raise InvalidArgument(f"{path} is neither a folder nor a .safetensors file")
    for pattern in TRAINED_BESIDE:
        if others := set(file.parent.glob(pattern)) - {file}:
            raise InvalidArgument(
                f"{min(others)} would not be sent; if it is no part of the adapter, move it"
            )
    is_its_own = file.name == WEIGHTS_FILE
    try:
        data = file.read_bytes()
        if not os.path.lexists(beside) or (has_config and not is_its_own):
            return data, {}
        if not is_its_own:
            advice = "give this one's as config, or {} if its file has the alpha"
            raise InvalidArgument(f"{beside} may be another adapter's; {advice}")
        return data, {**json.loads(beside.read_bytes())}
    except OSError as error:
        raise InvalidArgument(f"cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidArgument(f"{beside} must hold a JSON object: {error}") from None


def _plain(value: object) -> object:
    """PEFT's `to_dict` leaves sets and enums, and a trainer's numbers may be numpy's or torch's."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, Enum):
        return value.value
    if to_list := getattr(value, "tolist", None):
        return to_list()
    raise TypeError(f"it holds {quote(value)}")
