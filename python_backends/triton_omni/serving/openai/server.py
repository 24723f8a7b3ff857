"""Runs the routes on a thread of the launcher, so that they outlast a restart of Triton."""

import asyncio
import ipaddress
import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import uvicorn
from starlette.formparsers import MultiPartParser

from triton_omni.runtime.metrics import Metric, Metrics
from triton_omni.runtime.threads import spawn
from triton_omni.serving.openai.app import create_app
from triton_omni.serving.openai.backend.channel import TritonChannel
from triton_omni.serving.openai.http.acceptor import Acceptor
from triton_omni.serving.openai.http.access import AccessControl
from triton_omni.serving.openai.http.arrival import noting_arrivals
from triton_omni.serving.openai.http.connection import Connection
from triton_omni.serving.openai.http.uploads import Uploads
from triton_omni.serving.openai.wire.errors import STATUSES
from triton_omni.settings import Settings
from triton_omni.settings.addresses import grpc_target, with_port
from triton_omni.settings.triton_args import read_triton_args

_FLUSH_S = 10  # Triton has been drained by then; this is for slow readers of the last answers


@contextmanager
def serve_routes(
    settings: Settings,
    listener: socket.socket,
    ready: threading.Event,
    stop: threading.Event,
    metrics: Metrics,
    triton_args: Sequence[str] = (),
) -> Iterator[TritonChannel]:
    """Answer on `listener` for the length of the block, with 503 unless `ready` is set.

    Once `stop` is set, requests that are half sent are refused, and the others may finish.
    """
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the client is told of its bad form
    MultiPartParser.spool_max_size = 0  # files stay in memory, within the budget, and take no descriptors
    for status in STATUSES:  # an alert cannot see the first increase of a new counter
        metrics.record(Metric.OPENAI_ERRORS_TOTAL, 0, status=str(status))
    channel = TritonChannel(grpc_target(settings, triton_args), read_triton_args(triton_args))
    app = create_app(settings, channel, ready, metrics)
    uploads = Uploads(app, settings)
    on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    config = uvicorn.Config(
        noting_arrivals(AccessControl(uploads, api_key, on_loopback, settings.allowed_origin, metrics)),
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        http="h11",
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # every request is logged where it ends
        server_header=False,
        timeout_graceful_shutdown=_FLUSH_S,
    )

    class Server(uvicorn.Server):
        async def main_loop(self) -> None:
            state = {"config": config, "server_state": self.server_state, "app_state": self.lifespan.state}
            acceptor = Acceptor(partial(Connection, settings.read_timeout_s, **state), config.ssl, settings)
            with listener:
                accepting = asyncio.create_task(acceptor.run(listener))
                await super().main_loop()
                accepting.cancel()
                await asyncio.wait([accepting])

        async def on_tick(self, counter: int) -> bool:
            should_exit = await super().on_tick(counter)
            if should_exit or stop.is_set():
                uploads.close()
            return should_exit

    config.load()  # on this thread, where a failure ends the start
    server = Server(config)
    thread = spawn("openai-routes", server.run, [])  # with no socket of uvicorn's own
    try:
        yield channel
    finally:
        server.should_exit = True
        thread.join(_FLUSH_S + 5)
        channel.close()


def local_address(listener: socket.socket, port: int) -> str:
    """Where this machine reaches `port` on the listener's host."""
    host = listener.getsockname()[0]
    return with_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
