"""Where a server listens, and who may reach it."""

import ipaddress
import logging
import socket
from contextlib import ExitStack

from triton_omni.api.errors import SetupError
from triton_omni.runtime.settings import CLUSTER_KEY_VARIABLE, Settings

_log = logging.getLogger(__name__)


def check_ports(settings: Settings) -> None:
    if settings.api_key and not settings.openai_port:
        raise SetupError(
            "api_key protects only --openai-port, which is not set; Triton's own ports take no key"
        )
    with ExitStack() as sockets:
        for name in ("http_port", "grpc_port", "metrics_port", "openai_port"):
            if port := getattr(settings, name):
                sockets.enter_context(listen(settings.host, port, name))


def on_loopback(settings: Settings) -> Settings:
    """The settings of a server that only this host can reach, on a free gRPC port."""
    with listen("127.0.0.1", 0, "grpc_port") as probe:
        return settings.model_copy(update={"host": "127.0.0.1", "grpc_port": probe.getsockname()[1]})


def listen(host: str, port: int, name: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        flag = name.replace("_", "-")
        raise SetupError(f"cannot listen on {host}:{port}: {reason}; change --{flag} or --host") from None


def announce_ports(settings: Settings) -> None:
    ports = settings.http_port, settings.grpc_port, settings.metrics_port
    _log.info("ready on %s: HTTP port %d, gRPC port %d, metrics port %d", settings.host, *ports)
    if settings.openai_port:
        _log.info("the playground and OpenAI's routes are ready on port %d", settings.openai_port)
    if not (settings.runs("coordinator") or settings.cluster_key or _is_loopback(settings.host)):
        _log.warning("anybody who reaches this server can give it jobs; set %s", CLUSTER_KEY_VARIABLE)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
