"""The commands that set up, run and probe a server."""

import os
import shlex
import signal
import threading
from pathlib import Path

import click

from triton_omni.cli.options import read_settings, settings_flags
from triton_omni.client import Client
from triton_omni.errors import SetupError
from triton_omni.serving import launcher
from triton_omni.serving.placement import local_replicas
from triton_omni.serving.repository import render, triton_flags, with_local_model
from triton_omni.settings import API_KEY_VARIABLE, CLUSTER_KEY_VARIABLE, OPENAI_SETTINGS, Settings


@click.command()
@settings_flags()
@click.argument("triton_args", nargs=-1, metavar="[-- TRITONSERVER ARGS]")
def serve(config: Path | None, triton_args: tuple[str, ...], **values: object) -> None:
    """Run tritonserver in the foreground. SIGTERM or Ctrl-C drains it; a second Ctrl-C ends it at once."""
    if triton_args and not triton_args[0].startswith("-"):
        raise click.UsageError(f"unexpected argument {triton_args[0]!r}; a model is given with --model")
    settings = launcher.prepare(_with_keys_from_environment(config, values))
    stop = threading.Event()

    def begin_to_stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=stop.set).start()  # the interrupted thread may hold the event's lock

    signal.signal(signal.SIGTERM, begin_to_stop)
    signal.signal(signal.SIGINT, begin_to_stop)
    launcher.serve(settings, triton_args, stop)


def _with_keys_from_environment(config: Path | None, values: dict[str, object]) -> Settings:
    """A variable overrides the file, and the flag overrides both."""
    key = os.environ.pop(API_KEY_VARIABLE, None)  # Triton's processes have no use for it
    settings = read_settings(config, values)
    if settings.openai_port and key is not None and values["api_key"] is None:
        values = {**values, "api_key": key}
    if settings.spans_hosts and values["cluster_key"] is None:
        values = {**values, "cluster_key": os.environ.get(CLUSTER_KEY_VARIABLE)}
    return read_settings(config, values)


@click.command()
@click.option("--out", type=Path, required=True, metavar="DIR", help="Where to write the repository.")
@settings_flags()
def repository(out: Path, config: Path | None, **values: object) -> None:
    """Write a model repository for a plain tritonserver, and print the flags to start it with."""
    settings = with_local_model(read_settings(config, values))
    if local_replicas(settings):
        raise SetupError(
            "only serve runs replicas on this host; give each a --stages dit server and a --dit-url"
        )
    if settings.cluster_key:
        click.echo(
            f"triton-omni: cluster_key is not written; give tritonserver {CLUSTER_KEY_VARIABLE}", err=True
        )
    if ignored := [name for name in OPENAI_SETTINGS if getattr(settings, name)]:
        reason = "a plain tritonserver has no OpenAI routes; use serve for those"
        click.echo(f"triton-omni: ignoring {' and '.join(ignored)}: {reason}", err=True)
    render(settings, out)
    click.echo(shlex.join(triton_flags(settings, out)))


@click.command()
@click.option("--url", default="127.0.0.1:8001", metavar="HOST:PORT", help="The server's HTTP or gRPC port.")
def health(url: str) -> None:
    """Exit 0 only if every stage answers."""
    Client(url).check_health()
    click.echo("ok")
