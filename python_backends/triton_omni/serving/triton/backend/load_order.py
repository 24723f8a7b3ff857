"""Triton loads an ensemble's steps with it, but knows nothing of the models that they call."""

import os
from collections.abc import Sequence

import psutil

from triton_omni.api.errors import SetupError
from triton_omni.serving.common.loaded_models import LoadedModels
from triton_omni.settings.triton_args import TritonArgs, read_triton_args


def servers_args() -> TritonArgs:
    return read_triton_args(psutil.Process(os.getppid()).cmdline()[1:])


def require_loaded(deployment: str, parts: Sequence[str], loaded: LoadedModels) -> None:
    """Where models are loaded one by one, none may be ready while all its requests would fail."""
    args = servers_args()
    if args.model_control_mode.lower() != "explicit":
        return
    missing, how = [f"{deployment}_{part}" for part in parts if not loaded.pid(part)], "first"
    if not _server_listens():  # it is starting, and loads those that it was told to side by side
        asked = {f"{name}_coordinator" if name == deployment else name for name in args.load_model}
        missing, how = [model for model in missing if not asked & {model, "*"}], "too, with --load-model"
    if missing:
        raise SetupError(f"it calls other models; load {' and '.join(missing)} {how}")


def _server_listens() -> bool:
    return any(each.status == psutil.CONN_LISTEN for each in psutil.Process(os.getppid()).net_connections())
