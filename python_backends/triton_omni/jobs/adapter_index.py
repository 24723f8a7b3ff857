"""The file that says which upload each adapter's name stands for. Replacing it is what makes a swap."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from triton_omni.api.errors import StageFailed
from triton_omni.runtime.files import write_atomically

_FILE = "adapters.json"


class Entry(msgspec.Struct, frozen=True):
    digest: str
    size: int  # as `max_adapter_bytes` counts it


Index = dict[str, Entry | None]  # by name; None is an adapter of `--lora` that has been unloaded


def loaded_names(at_start: Iterable[str], index: Index) -> list[str]:
    """The names that a request may pick, given those of `--lora`."""
    return [name for name in dict.fromkeys([*at_start, *index]) if name not in index or index[name]]


def read_index(folder: Path) -> Index:
    try:
        return msgspec.json.decode((folder / _FILE).read_bytes(), type=Index)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise StageFailed(f"adapters: cannot read their index: {error.strerror}") from None


def write_index(folder: Path, index: Index) -> None:
    write_atomically(folder / _FILE, msgspec.json.encode(index))
