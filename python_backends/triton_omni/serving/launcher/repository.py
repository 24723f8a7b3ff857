"""Renders the model repository with one server's settings, and gives the flags that Triton needs for it."""

import os
import re
import shutil
from pathlib import Path

from triton_omni.api.errors import SetupError
from triton_omni.api.names import DEFAULT_NAME
from triton_omni.bagel.files.hub import open_checkpoint, with_local_paths
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.pipeline.engine_choice import choose_engine
from triton_omni.pipeline.memory.devices import Devices
from triton_omni.pipeline.memory.fitting import fit_to_memory, precheck
from triton_omni.pipeline.memory.memory_plan import as_asked
from triton_omni.settings import LAUNCHER, OPENAI, Settings, marked
from triton_omni.settings.addresses import address_flags
from triton_omni.settings.placement import inner_stages

_PACKAGE = Path(__file__).resolve().parents[2]
_CONFIG, _SCRIPT = "config.pbtxt", "1/model.py"
_BYTECODE = "1/__pycache__"
_NO_BYTECODE = "A file, so that Python writes no bytecode here: Triton would take that for a new model.\n"
_HEALTH_MODEL = """from triton_omni.serving.triton.health import HealthModel


class TritonPythonModel(HealthModel):
    pass
"""


def resolve(settings: Settings, *, runs_here: bool = True) -> Settings:
    """Return the settings that Triton's models get, with the model's local path and the memory plan.

    If the server runs elsewhere or later, memory is planned only from `device_memory`, not from what is free.
    """
    if not runs_here and settings.ar_engine == "auto":
        raise SetupError("ar_engine auto needs serve, which can fall back; give pytorch or trtllm")
    devices = Devices.of_size(settings) if settings.device_memory and not runs_here else None
    plans = runs_here or devices is not None
    settings = with_local_paths(settings, precheck(settings, devices) if plans else None)
    Tokenizer(checkpoint := open_checkpoint(settings))  # this checks what it can without torch
    return fit_to_memory(choose_engine(as_asked(settings, checkpoint, devices))) if plans else settings


def render(settings: Settings, destination: Path, *, replica: bool = False, preamble: str = "") -> bool:
    """Write the models of this host's main server, or of a `replica`'s, into `destination`.

    This replaces earlier models of the same name and touches no others. Return whether they differed.
    """
    values = settings.model_dump(mode="json", exclude={*marked(LAUNCHER, OPENAI)}, exclude_none=True)
    parameters = "".join(_parameter(key, value) for key, value in values.items() if value != [])
    installed = _PACKAGE / "model_repository"
    templates = installed if installed.is_dir() else _PACKAGE.parents[1] / "model_repository"
    if re.search(r"""[\s"'`$&|;<>()\\*?\[\]{}]""", str(destination.resolve())):
        # Triton starts its models through a shell, with the path unquoted, and then hangs.
        raise SetupError(
            f"Triton cannot load from {destination}: choose a path without spaces or shell syntax"
        )
    if destination.resolve() == templates:
        raise SetupError(f"{destination} holds the templates; choose another folder")
    try:
        files = {}
        for config in sorted(templates.glob("*/config.pbtxt")):
            folder = destination / config.parent.name.replace(DEFAULT_NAME, settings.name, 1)
            files[folder] = _files_of(config.parent, settings, parameters, replica, preamble)
        earlier = {
            folder: _earlier_config(folder, settings.name, bool(texts)) for folder, texts in files.items()
        }
        for folder, texts in files.items():
            if texts:
                (folder / "1").mkdir(parents=True, exist_ok=True)
            elif earlier[folder]:
                shutil.rmtree(folder)
            if (folder / _BYTECODE).is_dir() and texts:
                shutil.rmtree(folder / _BYTECODE)
            for name, text in texts.items():
                (folder / name).write_text(text)
    except OSError as error:
        raise SetupError(f"cannot write {error.filename or destination}: {error.strerror}") from None
    return any(text not in ("", files[folder].get(_CONFIG)) for folder, text in earlier.items())


def _files_of(
    template: Path, settings: Settings, parameters: str, replica: bool, preamble: str
) -> dict[str, str]:
    """Return a model's files by name, or no files if this server does not load the model."""
    part, script = template.name.removeprefix(f"{DEFAULT_NAME}_"), template / _SCRIPT
    if not _is_loaded(part, settings, replica):
        return {}
    config = (template / _CONFIG).read_text().replace(f'name: "{DEFAULT_NAME}', f'name: "{settings.name}')
    if not script.exists():
        return {_CONFIG: config}
    only_health = part == "coordinator" and not settings.runs("coordinator")
    source = _HEALTH_MODEL if only_health else script.read_text()
    return {_BYTECODE: _NO_BYTECODE, _SCRIPT: preamble + source, _CONFIG: f"{config}\n{parameters}"}


def _earlier_config(folder: Path, name: str, is_wanted: bool) -> str:
    """Return the config that is about to be replaced. Refuse to overwrite a model that is not ours."""
    if not (folder / _CONFIG).exists() and not any(folder.glob("*/*")):
        return ""
    config, script = (
        path.read_text(errors="replace") if path.exists() else ""
        for path in (folder / _CONFIG, folder / _SCRIPT)
    )
    is_ensemble = folder.name == name
    is_ours = (f'"{name}_coordinator"' in config) if is_ensemble else ("triton_omni" in script)
    if is_ours:
        return config
    if is_wanted:
        raise SetupError(f"{folder} holds another model; choose another --name or --out")
    return ""


def _is_loaded(name: str, settings: Settings, replica: bool) -> bool:
    if replica:
        return name == "dit"
    if name in ("ar", "dit"):
        return name in inner_stages(settings)
    if name == "adapters" and not settings.max_adapter_bytes:
        return False
    return name == "coordinator" or settings.runs("coordinator")


def triton_flags(settings: Settings, repository: Path) -> list[str]:
    return [
        f"--model-repository={repository.resolve()}",
        "--disable-auto-complete-config",  # the configs are complete, and completing them triples the start
        *address_flags(settings),
        # Each pooled gRPC call keeps the memory of its largest request, which may be a whole adapter.
        *(["--grpc-infer-allocation-pool-size=0"] if settings.max_adapter_bytes else []),
    ]


def _parameter(key: str, value: object) -> str:
    """Anything that protobuf's text format could misread is written in octal."""
    if isinstance(value, list):
        value = ",".join(value)
    text = os.fsencode(str(value).lower() if isinstance(value, bool) else str(value))
    escaped = "".join(chr(b) if 32 <= b < 127 and b not in b"\"'\\" else f"\\{b:03o}" for b in text)
    return f'parameters {{ key: "{key}" value {{ string_value: "{escaped}" }} }}\n'
