"""`--url`, with the flags for TLS and proxies that go with it."""

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import click

from triton_omni.api.errors import SetupError
from triton_omni.cli.options import Command
from triton_omni.client import Client

_HEADERS_VARIABLE = "TRITON_OMNI_HEADERS"


@dataclass(frozen=True)
class Remote:
    url: str
    ca_file: Path | None
    headers: dict[str, str] = field(repr=False)

    def client(self, **options: Any) -> Client:
        return Client(self.url, ca_file=self.ca_file, headers=self.headers, **options)


def url_flags(default: str | None = None) -> Callable[[Command], Command]:
    """The command gets all three as `url`: a `Remote`, or None."""
    url_help = f"An HTTP or gRPC port; https:// or grpcs:// for TLS. Default: {default or 'start one'}."
    header_help = f"For a proxy. Repeats, and adds to the lines of ${_HEADERS_VARIABLE}."

    def decorate(command: Command) -> Command:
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
            return command(url=Remote(url, ca_file, headers), **values)

        return cast(Command, call)

    return decorate


def _headers(lines: Iterable[str], source: str) -> dict[str, str]:
    headers: dict[str, str] = {}
    for line in lines:
        name, colon, value = map(str.strip, line.partition(":"))
        if not (colon and value):  # as when a shell's variable was unset; the line may be a secret
            raise SetupError(f"{source} must be `Name: value`")
        name = name.lower()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
