"""The addresses that Triton listens on, and whether other hosts reach them."""

import ipaddress
import socket
from collections.abc import Sequence

from triton_omni.api.errors import SetupError
from triton_omni.settings import CLUSTER_KEY_VARIABLE, Settings
from triton_omni.settings.triton_args import TritonArgs, read_triton_args

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    """A host name counts as loopback only if all of its addresses are."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def triton_host(settings: Settings) -> str:
    """Triton's ports cannot check an API key, so they stay on loopback if one is set."""
    if settings.triton_host:
        return settings.triton_host
    return LOOPBACK if settings.api_key and not is_loopback(settings.host) else settings.host


def address_flags(settings: Settings) -> list[str]:
    host = triton_host(settings)
    prefixed, bracketed = (f"ipv6:{host}", f"[{host}]") if ":" in host else (host, host)
    return [
        f"--http-address={prefixed}",
        f"--grpc-address={bracketed}",
        f"--metrics-address={prefixed}",
        f"--http-port={settings.http_port}",
        f"--grpc-port={settings.grpc_port}",
        f"--metrics-port={settings.metrics_port}",
    ]


def launched_args(settings: Settings, extra_flags: Sequence[str]) -> TritonArgs:
    """Parse the flags that `serve` gives Triton. Those after `--` come last, and win."""
    return read_triton_args([*address_flags(settings), *extra_flags])


def grpc_target(settings: Settings, extra_flags: Sequence[str]) -> str:
    """Return the address at which this host reaches Triton's gRPC port."""
    args = launched_args(settings, extra_flags)
    host = {"0.0.0.0": LOOPBACK, "[::]": "[::1]"}.get(args.grpc_address, args.grpc_address)
    return f"{host}:{args.grpc_port}"


def refuse_open_ports(args: TritonArgs) -> None:
    """Keep a stage server without the cluster's key on loopback, as it would take jobs from anybody."""
    for port, address in args.listeners.items():
        host = address.removeprefix("ipv4:").removeprefix("ipv6:").strip("[]")
        if not (address.startswith("unix:") or is_loopback(host)):
            raise SetupError(
                f"a stage server listens beyond loopback only with the cluster's key, and its {port} port "
                f"is on {host}; set {CLUSTER_KEY_VARIABLE} to the same secret on every host"
            )
