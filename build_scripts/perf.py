"""Start a server, and run perf_analyzer against it over HTTP, gRPC and streaming gRPC."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

_INPUTS = Path(__file__).resolve().parents[1] / "perf"


@contextmanager
def _server(flags: Sequence[str]) -> Iterator[dict[str, int]]:
    with ExitStack() as probes:
        ports = {
            name: probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in ("http", "grpc", "metrics")
        }
    command = [sys.executable, "-m", "triton_omni", "serve", *(f"--{n}-port={p}" for n, p in ports.items())]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen([*command, *flags], stderr=log) as server:
        try:
            while b"triton-omni: ready" not in Path(log.name).read_bytes():
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text(errors="replace"))
                time.sleep(0.2)
            yield ports
        finally:
            server.terminate()


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--analyzer", type=Path, required=True, help="The perf_analyzer binary.")
@click.option("--concurrency", default="4", show_default=True, help="As for --concurrency-range.")
@click.option("--requests", default=120, show_default=True, help="In each measurement.")
@click.argument("serve_flags", nargs=-1)
def main(analyzer: Path, concurrency: str, requests: int, serve_flags: tuple[str, ...]) -> None:
    """Other flags, such as --model, go to `triton-omni serve`."""
    libraries = ":".join(filter(None, [str(analyzer.parent.resolve()), os.environ.get("LD_LIBRARY_PATH")]))
    with _server(serve_flags) as ports:
        http, grpc = (["-i", name, "-u", f"127.0.0.1:{ports[name]}"] for name in ("http", "grpc"))
        runs = [
            ("HTTP", "draw.json", ["-m", "bagel", *http]),
            ("gRPC", "edit.json", ["-m", "bagel", *grpc]),
            ("Streaming gRPC", "chat.json", ["-m", "bagel_stream", *grpc, "--streaming", "--async"]),
        ]
        for title, inputs, flags in runs:
            click.echo(f"\n=== {title}: perf/{inputs} ===")
            load = [f"--concurrency-range={concurrency}", f"--request-count={requests}"]
            command = [str(analyzer), *flags, *load, f"--input-data={_INPUTS / inputs}"]
            if subprocess.run(command, env={**os.environ, "LD_LIBRARY_PATH": libraries}).returncode:
                sys.exit(f"perf_analyzer failed over {title}")


if __name__ == "__main__":
    main()
