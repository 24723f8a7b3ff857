"""Fetches a Hugging Face repository into the usual cache."""

import re
from collections.abc import Sequence
from pathlib import Path

import psutil

from triton_omni.api.errors import SetupError
from triton_omni.runtime.sigterm import exiting_at_once_on_sigterm

# Newer versions of the library never come back to such a file. Older ones resume `ETAG.incomplete`.
_UNIQUE_PARTIAL = re.compile(r"\w+\.\w+\.incomplete")


def download(
    setting: str, repository: str, revision: str | None, telltale: str | None, patterns: Sequence[str]
) -> Path:
    """The small file `telltale` comes first, so that a wrong id costs no gigabytes."""
    import huggingface_hub  # slow to import, and most starts have a folder
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        with exiting_at_once_on_sigterm(_remove_partial_files):
            if telltale:
                huggingface_hub.hf_hub_download(repository, telltale, revision=revision)
            fetch = huggingface_hub.snapshot_download
            return Path(fetch(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's errors, and its HTTP client's, share no base class
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            reason = "it is not in the cache, and HF_HUB_OFFLINE is set"
        elif isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            advice = "; if it is a fine-tune of BAGEL, give --base-model" if setting == "model" else ""
            reason = f"it has no {telltale}{advice}"
        else:
            reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"{setting} {repository} is not a folder, and cannot be had from Hugging Face: {reason}"
        ) from None


def _remove_partial_files() -> None:
    """The library does so only as it unwinds."""
    for path in (Path(file.path) for file in psutil.Process().open_files()):
        if _UNIQUE_PARTIAL.fullmatch(path.name):
            path.unlink(missing_ok=True)
