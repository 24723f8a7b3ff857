"""Runs the routes on a thread of the launcher, so that they outlast a restart of Triton."""

import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from triton_omni.serving.openai.guard import Guard
from triton_omni.settings import Settings

_FLUSH_S = 10  # Triton has been drained by then; this is for slow readers of the last answers


@contextmanager
def serve_routes(settings: Settings, listener: socket.socket, ready: threading.Event) -> Iterator[None]:
    """Answer on `listener` for the length of the block, with 503 unless `ready` is set."""
    # Read as gRPC loads. A restart forks only to exec, and gRPC's fork handlers can hang on a live call.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    from triton_omni.serving.openai.app import create_app

    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the client is told of its bad form
    app = create_app(settings, local_address(listener, settings.grpc_port), ready)
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    config = uvicorn.Config(
        Guard(app, api_key, on_loopback=ipaddress.ip_address(listener.getsockname()[0]).is_loopback),
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # the coordinator logs every request
        server_header=False,
        timeout_graceful_shutdown=_FLUSH_S,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="openai-routes", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(_FLUSH_S + 5)


def local_address(listener: socket.socket, port: int) -> str:
    """Where this machine reaches `port` on the listener's host."""
    host = listener.getsockname()[0]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
