"""The commands that set up, run and probe a server."""

import os
import shlex
import signal
import threading
from pathlib import Path

import click

from triton_omni.api.errors import SetupError
from triton_omni.api.names import DEFAULT_NAME
from triton_omni.cli.connection import Remote, url_flags
from triton_omni.cli.options import given, servers_defaults, settings_flags
from triton_omni.runtime.files import write_in_place
from triton_omni.runtime.sigterm import ending_signals
from triton_omni.serving.launcher import supervisor
from triton_omni.serving.launcher.migration import migrated_scripts
from triton_omni.serving.launcher.repository import render, resolve, triton_flags
from triton_omni.settings import (
    API_KEY_VARIABLE,
    CLUSTER_KEY_VARIABLE,
    OPENAI,
    Settings,
    marked,
    parse_settings,
)
from triton_omni.settings.addresses import is_loopback, triton_host
from triton_omni.settings.config_file import read_config_file
from triton_omni.settings.placement import local_replicas


@click.command()
@settings_flags()
@click.argument("triton_args", nargs=-1, metavar="[-- TRITONSERVER ARGS]")
def serve(config: Path | None, triton_args: tuple[str, ...], **values: object) -> None:
    """Run tritonserver in the foreground. SIGTERM, SIGHUP or Ctrl-C drains it; a second Ctrl-C ends it."""
    if triton_args and not triton_args[0].startswith("-"):
        raise click.UsageError(f"unexpected argument {triton_args[0]!r}; a model is given with --model")
    in_file = servers_defaults() | (read_config_file(config) if config else {})  # once, as it may be a pipe
    settings = _with_keys_from_environment(in_file, values)
    if settings.openai_port and not settings.api_key and "api_key" in in_file:
        # This happens if a template's variable was unset, or if the key begins with #.
        blank = f"api_key in {config} is empty"
        if not is_loopback(settings.host):
            raise SetupError(f"{blank}; give a key, or delete that line to let anybody call {settings.host}")
        click.echo(f"triton-omni: {blank}, so OpenAI's routes ask for no key", err=True)
    settings = supervisor.prepare(settings, triton_args)
    stop = threading.Event()

    def begin_to_stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=stop.set).start()  # the interrupted thread may hold the event's lock

    for number in signal.SIGINT, *ending_signals():
        signal.signal(number, begin_to_stop)
    supervisor.serve(settings, triton_args, stop)


def _with_keys_from_environment(in_file: dict[str, object], values: dict[str, object]) -> Settings:
    """A variable overrides the file, and the flag overrides both."""
    key = os.environ.pop(API_KEY_VARIABLE, None)  # Triton's processes have no use for it
    settings = parse_settings(in_file | given(values))
    if key is not None and values["api_key"] is None and _key_matters(settings, key):
        values = {**values, "api_key": key}
    if settings.spans_hosts and values["cluster_key"] is None:
        values = {**values, "cluster_key": os.environ.get(CLUSTER_KEY_VARIABLE)}
    return parse_settings(in_file | given(values))


def _key_matters(settings: Settings, key: str) -> bool:
    """Servers may share an environment, so the key counts only with the OpenAI port or an open front."""
    if settings.openai_port:
        return True
    return (
        bool(key)
        and settings.runs("coordinator")
        and not (settings.triton_host or is_loopback(settings.host))
    )


@click.command()
@click.option("--out", type=Path, required=True, metavar="DIR", help="Where to write the repository.")
@settings_flags()
def repository(out: Path, config: Path | None, **values: object) -> None:
    """Write a model repository for a plain tritonserver, and print the flags to start it with."""
    in_file = read_config_file(config) if config else {}
    settings = resolve(_with_keys_from_environment(in_file, values), runs_here=False)
    if local_replicas(settings):
        raise SetupError(
            "only serve runs replicas on this host; give each a --stages dit server and a --dit-url"
        )
    if settings.cluster_key or not (settings.runs("coordinator") or is_loopback(triton_host(settings))):
        click.echo(
            f"triton-omni: cluster_key is not written; give tritonserver {CLUSTER_KEY_VARIABLE}", err=True
        )
    fields = Settings.model_fields
    if ignored := [name for name in marked(OPENAI) if getattr(settings, name) != fields[name].default]:
        reason = "a plain tritonserver has no OpenAI routes; use serve for those"
        click.echo(f"triton-omni: ignoring {' and '.join(ignored)}: {reason}", err=True)
    if not settings.triton_host and triton_host(settings) != settings.host:
        click.echo("triton-omni: with an API key, only --triton-host opens Triton's ports", err=True)
    if render(settings, out):
        advice = "to serve both, give these another --name"
        click.echo(f"triton-omni: replaced the models named {settings.name} in {out}; {advice}", err=True)
    click.echo(shlex.join(triton_flags(settings, out)))


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def migrate(folder: Path) -> None:
    """Update a model repository that an earlier release wrote. Its settings stay as they are."""
    write_in_place(scripts := migrated_scripts(folder))
    click.echo("\n".join(f"updated {script}" for script in scripts) or f"nothing to update in {folder}")


@click.command()
@url_flags("127.0.0.1:8001")
@click.option("--name", default=DEFAULT_NAME, metavar="NAME", help="The server's --name.")
def health(url: Remote, name: str) -> None:
    """Exit 0 only if every stage answers."""
    url(name=name).check_health()
    click.echo("ok")
