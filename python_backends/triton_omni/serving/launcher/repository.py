"""The model repository with one server's settings in it, and the flags that Triton needs beside it."""

import os
import re
import shutil
from pathlib import Path

from triton_omni import demo
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.hub import locate
from triton_omni.bagel.tokenizer import Tokenizer
from triton_omni.errors import SetupError
from triton_omni.serving.placement import inner_stages
from triton_omni.settings import OPENAI_SETTINGS, Settings

_PACKAGE = Path(__file__).resolve().parents[1]
_LAUNCH_SETTINGS = {"host", "http_port", "grpc_port", "metrics_port", "drain_timeout_s", *OPENAI_SETTINGS}
_STEWARD = """from triton_omni.serving.triton.steward import Steward


class TritonPythonModel(Steward):
    pass
"""


def with_local_model(settings: Settings) -> Settings:
    """Fetch the model, and check what can be checked without torch, before any process is started."""
    folder = locate(settings.model, settings.revision)
    Tokenizer(Checkpoint(folder))
    return settings.model_copy(
        update={"model": None if folder == demo.CHECKPOINT else str(folder), "revision": None}
    )


def render(settings: Settings, destination: Path, *, replica: bool = False) -> None:
    """Write the models of this host's main server, or of a `replica`'s, into `destination`.

    Earlier copies of our models go, and nothing else there is touched.
    """
    values = settings.model_dump(mode="json", exclude=_LAUNCH_SETTINGS, exclude_none=True)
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
        for config in sorted(templates.glob("*/config.pbtxt")):
            folder, script = destination / config.parent.name, config.parent / "1" / "model.py"
            if not _is_loaded(folder.name, settings, replica):
                if (folder / config.name).exists():
                    shutil.rmtree(folder)
                continue
            (folder / "1").mkdir(parents=True, exist_ok=True)
            (folder / config.name).write_text(
                config.read_text() + (f"\n{parameters}" if script.exists() else "")
            )
            if script.exists():
                stewards = folder.name == "bagel_coordinator" and not settings.runs("coordinator")
                (folder / "1" / script.name).write_text(_STEWARD if stewards else script.read_text())
    except OSError as error:
        raise SetupError(f"cannot write {error.filename or destination}: {error.strerror}") from None


def _is_loaded(model: str, settings: Settings, replica: bool) -> bool:
    name = model.removeprefix("bagel_")
    if replica:
        return name == "dit"
    if name in ("ar", "dit"):
        return name in inner_stages(settings)
    return name == "coordinator" or settings.runs("coordinator")


def triton_flags(settings: Settings, repository: Path) -> list[str]:
    bracketed = f"[{settings.host}]" if ":" in settings.host else settings.host
    return [
        f"--model-repository={repository.resolve()}",
        "--disable-auto-complete-config",  # the configs are complete, and completing them triples the start
        f"--http-address={'ipv6:' if ':' in settings.host else ''}{settings.host}",
        f"--grpc-address={bracketed}",
        f"--metrics-address={'ipv6:' if ':' in settings.host else ''}{settings.host}",
        f"--http-port={settings.http_port}",
        f"--grpc-port={settings.grpc_port}",
        f"--metrics-port={settings.metrics_port}",
    ]


def _parameter(key: str, value: object) -> str:
    """Anything that protobuf's text format could misread is written in octal."""
    if isinstance(value, list):
        value = ",".join(value)
    text = os.fsencode(str(value).lower() if isinstance(value, bool) else str(value))
    escaped = "".join(chr(b) if 32 <= b < 127 and b not in b"\"'\\" else f"\\{b:03o}" for b in text)
    return f'parameters {{ key: "{key}" value {{ string_value: "{escaped}" }} }}\n'
