"""From what the user typed as the model to a folder on this machine."""

import re
from pathlib import Path

from triton_omni import demo
from triton_omni.errors import SetupError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate(model: str | None, revision: str | None = None) -> Path:
    """Return the folder `model`, or the cached copy of that Hugging Face id, downloading it if need be."""
    if model is None:
        model = str(demo.CHECKPOINT)
    path = Path(model).expanduser()
    if model and path.is_dir():
        if revision is not None:
            raise SetupError(f"revision applies to a Hugging Face id, but {model} is a folder")
        return path.resolve()
    if path.is_file():
        raise SetupError(f"model {model} is a file; give the folder that holds it")
    if not _HUB_ID.fullmatch(model):
        raise SetupError(f"model {model!r} is neither a folder nor a Hugging Face id (owner/name)")
    return _download(model, revision)


def _download(repository: str, revision: str | None) -> Path:
    import huggingface_hub  # slow to import, and most starts have a folder

    try:
        # One small file first, so that a wrong id costs no gigabytes.
        huggingface_hub.hf_hub_download(repository, "llm_config.json", revision=revision)
        patterns = ["*.json", "*.safetensors"]
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's errors, and its HTTP client's, share no base class
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            reason = "it is not in the cache, and HF_HUB_OFFLINE is set"
        else:
            reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"model {repository} is not a folder, and cannot be had from Hugging Face: {reason}"
        ) from None
