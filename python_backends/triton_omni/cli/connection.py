"""The server that a command talks to: a running one, or a private one that lasts as long as the command."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import click

from triton_omni.api.errors import SetupError
from triton_omni.cli.options import Callback, given, read_settings, settings_flags
from triton_omni.client import Client
from triton_omni.runtime.sigterm import unwind_on_sigterm
from triton_omni.serving.launcher.supervisor import private_server
from triton_omni.settings import COMPUTE, Settings, marked

_HEADERS_VARIABLE = "TRITON_OMNI_HEADERS"

Remote = Callable[..., Client]  # makes a client of the running server that `--url` names


def url_flags(default: str | None = None) -> Callable[[Callback], Callback]:
    """Add `--url`, `--ca-file` and `--header`. The command gets them as `url`, a `Remote` or None."""
    url_help = f"An HTTP or gRPC port; https:// or grpcs:// uses TLS. Default: {default or 'start one'}."
    header_help = f"A header for a proxy. Repeats, and adds to the lines of ${_HEADERS_VARIABLE}."

    def decorate(command: Callback) -> Callback:
        @click.option("--url", default=default, metavar="HOST:PORT", help=url_help)
        @click.option("--ca-file", type=Path, metavar="FILE", help="Trust only these certificates, in PEM.")
        @click.option("--header", multiple=True, metavar="'NAME: VALUE'", help=header_help)
        @functools.wraps(command)
        def call(url: str | None, ca_file: Path | None, header: tuple[str, ...], **values: object) -> object:
            if url is None:
                if ca_file or header:
                    raise click.UsageError(f"{'--ca-file' if ca_file else '--header'} needs --url")
                return command(url=None, **values)
            lines = filter(str.strip, os.environ.get(_HEADERS_VARIABLE, "").splitlines())
            headers = _headers(lines, f"each line of {_HEADERS_VARIABLE}") | _headers(header, "--header")
            return command(url=functools.partial(Client, url, ca_file=ca_file, headers=headers), **values)

        return cast(Callback, call)

    return decorate


def _headers(lines: Iterable[str], source: str) -> dict[str, str]:
    headers: dict[str, str] = {}
    for line in lines:
        name, colon, value = map(str.strip, line.partition(":"))
        if not (colon and value):  # the message omits the line, which may hold a secret
            raise SetupError(f"{source} must be `Name: value`")
        name = name.lower()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def connection_flags(command: Callback) -> Callback:
    return url_flags()(settings_flags(marked(COMPUTE))(command))


def take_settings(values: dict[str, object]) -> dict[str, object]:
    """Move the settings out of `values`, leaving the inputs. `--lora NAME=PATH` sets one of each."""
    settings = {name: values.pop(name) for name in marked(COMPUTE)}
    if isinstance(lora := values.get("lora"), str) and "=" in lora:
        settings["lora"], values["lora"] = lora, lora.partition("=")[0].strip()
    return settings


def choose_server(url: Remote | None, config: Path | None, values: Mapping[str, object]) -> Remote | Settings:
    """Return the running server, or else the settings of a private one."""
    if url is None:
        return read_settings(config, values)
    if unused := given({"config": config, **values, "name": None}):
        flag = next(iter(unused)).replace("_", "-") + (" NAME=PATH" if set(unused) == {"lora"} else "")
        raise click.UsageError(f"--{flag} is for a private server, and cannot go with --url")
    return functools.partial(url, **given(values))


@contextmanager
def connect(server: Remote | Settings, retry_s: float = 0) -> Iterator[Client]:
    if isinstance(server, Settings):
        unwind_on_sigterm()
        with private_server(server) as address:
            yield Client(address, name=server.name, retry_s=retry_s)
    else:
        yield server(retry_s=retry_s)
