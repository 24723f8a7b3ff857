"""The `triton-omni` command."""

import logging
import os
import sys

import click

from triton_omni.api.errors import RequestError, SetupError
from triton_omni.api.version import __version__
from triton_omni.cli.batch.command import batch
from triton_omni.cli.bench import bench
from triton_omni.cli.doctor import doctor
from triton_omni.cli.export import export
from triton_omni.cli.generate import generate
from triton_omni.cli.server import health, migrate, repository, serve
from triton_omni.runtime import address_space
from triton_omni.serving.common.log import unblock_stderr


@click.group(
    commands=[serve, generate, batch, repository, migrate, export, health, doctor, bench],
    context_settings={"max_content_width": 110},
)
@click.version_option(__version__)
@click.pass_context
def _commands(context: click.Context) -> None:
    """Serve BAGEL, which draws, edits and explains images, on NVIDIA Triton Inference Server."""
    if context.invoked_subcommand == serve.name:  # only a server must not block on a slow log reader
        unblock_stderr()


def main() -> None:
    run(_commands)


def run(command: click.Command) -> None:
    """Run a command, and report any failure that the user can fix in one line, without a traceback."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # otherwise gRPC logs each failed handshake
    logging.basicConfig(format="triton-omni: %(message)s")
    logging.getLogger("triton_omni").setLevel(logging.INFO)
    address_space.limit_arenas()
    try:
        command(prog_name="triton-omni")
    except BaseException as error:  # a panic in the tokenizer is not an Exception
        cause = " ".join(str(error).splitlines())
        if address_space.has_run_out(error):
            cause = address_space.with_limit(cause or "out of memory")
        elif not isinstance(error, SetupError | RequestError | ConnectionError):
            raise
        sys.exit(f"triton-omni: error: {cause}")
