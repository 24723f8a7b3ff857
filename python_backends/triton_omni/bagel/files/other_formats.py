"""Recognises weights that are not in safetensors files, and says how to convert them."""

import re
from collections.abc import Container
from pathlib import Path

from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.weight_files import VAE_FILE, Files

OTHER_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".distcp")
WEIGHT_SUFFIXES = (".safetensors", *OTHER_SUFFIXES)

_TRAINER_STATE = re.compile(
    r"optim|scheduler|scaler|rng_state|random_states|training_args|data_status|extra_state"
    r"|trainer_state|sampler|dl_state_dict|custom_checkpoint"
)
_CONVERT_PICKLE = (
    "python -c \"import sys, pathlib, torch, safetensors.torch as st; d = torch.load(sys.argv[1], 'cpu'); "
    "[d := d.get(k, d) for k in ('app', 'state_dict', 'model_state_dict', 'model', 'module')]; "
    "st.save_file({k: v.contiguous().clone() for k, v in d.items()}, "
    "pathlib.Path(sys.argv[1]).with_suffix('.safetensors'))\""
)
# By a pattern of the file's name: the format, and how to convert it.
_FORMATS = {
    r"\.distcp$": (
        "a shard of a torch.distributed checkpoint",
        "convert its folder with: python -m torch.distributed.checkpoint.format_utils dcp_to_torch "
        f"FOLDER model.pt && {_CONVERT_PICKLE} model.pt",
    ),
    r"_(model|optim)_states\.pt$": (
        "a shard of a DeepSpeed checkpoint",
        "in the folder that holds DeepSpeed's script, run: python zero_to_fp32.py . OUT --safe_serialization",
    ),
    r"rank_?0+\.|world_size_\d": (
        "one rank's shard of an FSDP checkpoint",
        "load it in the trainer, gather it with torch.distributed.checkpoint.state_dict.get_model_state_dict("
        "model, options=StateDictOptions(full_state_dict=True)), "
        "and write that with safetensors.torch.save_file",
    ),
    "": ("a PyTorch pickle", f"convert it, or each of its shards, with: {_CONVERT_PICKLE} FILE"),
}


def weights_in(
    folder: Path, files: Files, pattern: str, suffixes: Container[str] = OTHER_SUFFIXES
) -> list[Path]:
    """Return the matching files, but for a trainer's state."""
    found = (file for file in files.glob(folder, pattern) if file.suffix.lower() in suffixes)
    return sorted(file for file in found if not (_TRAINER_STATE.search(file.name) or file.is_dir()))


def refuse_other_formats(path: Path, files: Files) -> None:
    """Refuse a file of another format, or a folder that has no weights but such files."""
    if not path.is_dir():
        found = [path] if path.suffix.lower() in OTHER_SUFFIXES else []
    elif files.safetensors_in(path) - {VAE_FILE}:
        return
    else:
        found = weights_in(path, files, "*")
        if not (found or files.glob(path, "*/*.safetensors")):  # shards often lie one folder down
            found = weights_in(path, files, "*/*")
    for pattern, (name, advice) in _FORMATS.items():
        if file := next((each for each in found if re.search(pattern, each.name)), None):
            raise SetupError(f"{file} is {name}, but only safetensors files are read; {advice}")
