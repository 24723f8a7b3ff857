"""The server that a command talks to: a running one, or a private one that lasts as long as the command."""

import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from triton_omni.cli.options import given, read_settings, settings_flags
from triton_omni.client import Client
from triton_omni.serving.launcher import private_server

_Command = TypeVar("_Command", bound=Callable[..., Any])

PRIVATE_SETTINGS = ("model", "revision", "device", "dtype", "quantize", "kernels", "cuda_graphs")


def connection_flags(command: _Command) -> _Command:
    url = click.option("--url", metavar="HOST:PORT", help="A server's HTTP or gRPC port. Default: start one.")
    return url(settings_flags(PRIVATE_SETTINGS)(command))


@contextmanager
def connect(url: str | None, config: Path | None, values: Mapping[str, object]) -> Iterator[Client]:
    if url is not None:
        if unused := given({"config": config, **values}):
            raise click.UsageError(
                f"--{next(iter(unused))} is for a private server, and cannot go with --url"
            )
        yield Client(url)
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwind, to stop the server
    with private_server(read_settings(config, values)) as address:
        yield Client(address)
