"""Runs `triton-omni serve` on free loopback ports. It logs to this process's standard error."""

import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from triton_omni import Client, RequestError, SetupError

_STOP_S = 60


@dataclass(frozen=True)
class Server:
    client: Client
    metrics_port: int

    def metric(self, series: str) -> float:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=30) as response:
            page = response.read().decode()
        (value,) = re.findall(rf"^triton_omni_{re.escape(series)} (\S+)$", page, re.MULTILINE)
        return float(value)


@contextmanager
def serve(*flags: str) -> Iterator[Server]:
    """The server is ready inside the block. The part's time limit ends a start that hangs."""
    with ExitStack() as probes:
        sockets = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        http, grpc, metrics = (each.getsockname()[1] for each in sockets)
    ports = f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"
    process = subprocess.Popen([sys.executable, "-m", "triton_omni", "serve", *ports, *flags])
    try:
        client = Client(f"grpc://127.0.0.1:{grpc}")
        while not _is_healthy(client):
            if process.poll() is not None:
                raise SetupError(f"serve ended with status {process.returncode}; the part's log says why")
            time.sleep(0.25)
        yield Server(client, metrics)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_S)
        process.kill()
        process.wait()


def _is_healthy(client: Client) -> bool:
    try:
        client.check_health()
    except (ConnectionError, RequestError):
        return False
    return True
