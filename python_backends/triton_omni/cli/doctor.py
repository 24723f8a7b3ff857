"""`triton-omni doctor`."""

import signal
import sys
from pathlib import Path

import click

from triton_omni.cli.options import read_settings, settings_flags
from triton_omni.doctor.findings import Verdict
from triton_omni.errors import SetupError


@click.command()
@click.option("--no-requests", is_flag=True, help="Only look and calculate; start no server.")
@settings_flags()
def doctor(config: Path | None, no_requests: bool, **values: object) -> None:
    """Check that serve would work with these flags, down to real requests through each available engine."""
    settings = read_settings(config, values)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwind, to stop the server
    try:
        from triton_omni.doctor.examination import examine  # imports torch, which other commands do without
    except (ImportError, OSError) as error:
        raise SetupError(f"the installation is broken: {error}") from None

    broken = []
    for finding in examine(settings, requests=not no_requests):
        click.echo(finding)
        if finding.verdict is Verdict.BROKEN:
            broken.append(finding.subject)
    if broken:
        raise SetupError(f"broken: {', '.join(broken)}")
    click.echo("nothing is broken")
