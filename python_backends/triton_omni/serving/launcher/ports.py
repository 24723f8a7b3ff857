"""Where a server listens, and who may reach it."""

import logging
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from triton_omni.api.errors import SetupError
from triton_omni.settings import API_KEY_VARIABLE, Settings
from triton_omni.settings.addresses import (
    LOOPBACK,
    launched_args,
    refuse_open_ports,
    triton_host,
    with_port,
)

_log = logging.getLogger(__name__)


def check_ports(settings: Settings, extra_flags: Sequence[str]) -> None:
    if settings.api_key and not settings.openai_port:
        raise SetupError(
            "api_key protects only --openai-port, which is not set; Triton's own ports take no key. "
            f"Give that port, or drop api_key and {API_KEY_VARIABLE}"
        )
    if not (settings.runs("coordinator") or settings.cluster_key):
        refuse_open_ports(launched_args(settings, extra_flags))
    with holding_triton_ports(settings) as sockets:
        if settings.openai_port:
            sockets.enter_context(listen(settings.host, settings.openai_port, "openai_port"))


def holding_triton_ports(settings: Settings) -> ExitStack:
    """Bind Triton's ports, or raise. Triton would find a taken port only after it had loaded the weights."""
    with ExitStack() as sockets:
        host, host_flag = triton_host(settings), "--triton-host" if settings.triton_host else "--host"
        for name in ("http_port", "grpc_port", "metrics_port"):
            sockets.enter_context(listen(host, getattr(settings, name), name, host_flag))
        return sockets.pop_all()


def on_loopback(settings: Settings) -> Settings:
    """Return the settings of a server that only this host can reach, on a free gRPC port."""
    with listen(LOOPBACK, 0, "grpc_port") as probe:
        return settings.model_copy(update={"triton_host": LOOPBACK, "grpc_port": probe.getsockname()[1]})


def listen(host: str, port: int, name: str, host_flag: str = "--host") -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        flag = name.replace("_", "-")
        raise SetupError(
            f"cannot listen on {with_port(host, port)}: {reason}; change --{flag} or {host_flag}"
        ) from None


def announce_ports(settings: Settings, extra_flags: Sequence[str]) -> None:
    host, ports = triton_host(settings), (settings.http_port, settings.grpc_port, settings.metrics_port)
    _log.info("ready on %s: HTTP port %d, gRPC port %d, metrics port %d", host, *ports)
    usual = launched_args(settings, ()).listeners
    for port, address in launched_args(settings, extra_flags).listeners.items():
        if address != usual.get(port):
            _log.info("the flags after -- put Triton's %s port on %s", port, address)
    if settings.openai_port:
        _log.info("the playground and OpenAI's routes are ready on port %d", settings.openai_port)
    if host != settings.host and not settings.triton_host:
        _log.info("Triton's ports take no API key, so --host does not open them; --triton-host does")
