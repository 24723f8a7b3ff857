"""The server that a command talks to: a running one, or a private one that lasts as long as the command."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import click

from triton_omni.api.names import DEFAULT_NAME
from triton_omni.cli.options import Command, given, read_settings, settings_flags
from triton_omni.cli.remote import Remote, url_flags
from triton_omni.client import Client
from triton_omni.runtime.sigterm import unwind_on_sigterm
from triton_omni.serving.launcher.supervisor import private_server
from triton_omni.settings import COMPUTE, marked


def connection_flags(command: Command) -> Command:
    return url_flags()(settings_flags(marked(COMPUTE))(command))


def take_settings(values: dict[str, object]) -> dict[str, object]:
    """Leave only the inputs in `values`. `--lora NAME=PATH` is both: it loads an adapter, and picks it."""
    settings = {name: values.pop(name) for name in marked(COMPUTE)}
    if isinstance(lora := values.get("lora"), str) and "=" in lora:
        settings["lora"], values["lora"] = lora, lora.partition("=")[0].strip()
    return settings


@contextmanager
def connect(
    url: Remote | None, config: Path | None, values: Mapping[str, object], retry_s: float = 0
) -> Iterator[Client]:
    if url is not None:
        if unused := given({"config": config, **values, "name": None}):
            flag = next(iter(unused)).replace("_", "-") + (" NAME=PATH" if set(unused) == {"lora"} else "")
            raise click.UsageError(f"--{flag} is for a private server, and cannot go with --url")
        name = values.get("name")
        yield url.client(name=DEFAULT_NAME if name is None else str(name), retry_s=retry_s)
        return
    unwind_on_sigterm()
    settings = read_settings(config, values)
    with private_server(settings) as address:
        yield Client(address, name=settings.name, retry_s=retry_s)
