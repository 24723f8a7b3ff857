"""`triton-omni doctor`, which checks an installation."""

from pathlib import Path

import click

from triton_omni.api.errors import SetupError
from triton_omni.cli.options import read_settings, servers_defaults, settings_flags
from triton_omni.runtime.sigterm import unwind_on_sigterm
from triton_omni.tools.doctor.findings import Verdict


@click.command()
@click.option("--no-requests", is_flag=True, help="Skip the checks that start a server.")
@settings_flags()
def doctor(config: Path | None, no_requests: bool, **values: object) -> None:
    """Check that serve would work with these flags, and send real requests to each available engine."""
    settings = read_settings(config, values, **servers_defaults())
    unwind_on_sigterm()
    try:  # it imports torch, which other commands do without
        from triton_omni.tools.doctor.examination import examine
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
