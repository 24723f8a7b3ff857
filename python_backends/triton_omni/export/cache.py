"""Caches the text expert's Qwen3 export, which `serve` writes on first use."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash

from triton_omni.api.errors import SetupError
from triton_omni.api.fingerprint import sample_of
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.spec.config import read_json
from triton_omni.export.staging import staged
from triton_omni.export.text_model import MANIFEST, describe, write_text_model
from triton_omni.runtime.files import cache_folder

_log = logging.getLogger(__name__)

_LOCK_WAIT_S = 3600


def cached_text_model(checkpoint: Checkpoint, dtype: str) -> Path:
    """Return the export's folder, after writing it if it is missing, incomplete or of other weights."""
    source = xxhash.xxh3_64_hexdigest(os.fsencode(checkpoint.path.resolve()))
    entry = cache_folder() / "text-models" / f"{sample_of(checkpoint.fingerprint)}-{dtype}-{source}"
    manifests = describe(checkpoint, dtype), _manifest_of_format_1(checkpoint, dtype)
    if not _is_current(entry, manifests):  # checked before locking, so a filled cache may be read-only
        with _locked(entry.parent):
            if not _is_current(entry, manifests):
                _log.info("exporting the text expert to %s", entry)
                with staged(entry.parent) as draft:
                    write_text_model(checkpoint, draft / entry.name, dtype)
    return entry


def _manifest_of_format_1(checkpoint: Checkpoint, dtype: str) -> dict[str, object]:
    """Return the manifest of format 1, which has only a sampled fingerprint and the files' stamps."""
    stamps = sorted({(tensor.file, tensor.stamp) for tensor in checkpoint.tensors.values()})
    sources = [list(stamp) for _, stamp in stamps]
    return {"format": 1, "weights": sample_of(checkpoint.fingerprint), "dtype": dtype, "sources": sources}


def _is_current(entry: Path, manifests: Sequence[dict[str, object]]) -> bool:
    try:
        shards = read_json(entry / "model.safetensors.index.json").get("weight_map", {}).values()
        whole = all((entry / name).is_file() for name in {"config.json", *shards})
        return whole and read_json(entry / MANIFEST) in manifests
    except SetupError:
        return False


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    """Lock the cache, so that servers that start together export once. A dead process loses its lock."""
    with ExitStack() as stack:
        try:
            root.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((root / ".lock").open("ab"))
            deadline = time.monotonic() + _LOCK_WAIT_S
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise SetupError(f"another process has been exporting to {root} for {_LOCK_WAIT_S} s")
                time.sleep(0.1)
        except OSError as error:
            raise SetupError(f"cannot export to {root}: {error.strerror}; set XDG_CACHE_HOME") from None
        yield
