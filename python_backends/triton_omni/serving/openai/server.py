"""Runs the routes on a thread of the launcher, so that they outlast a restart of Triton."""

import asyncio
import ipaddress
import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import uvicorn
from starlette.formparsers import MultiPartParser
from starlette.types import ASGIApp

from triton_omni.runtime.metrics import Metric, Metrics
from triton_omni.runtime.threads import spawn
from triton_omni.serving.openai.app import create_app
from triton_omni.serving.openai.backend.channel import TritonChannel
from triton_omni.serving.openai.http.access import AccessControl
from triton_omni.serving.openai.http.arrival import noting_arrivals
from triton_omni.serving.openai.http.connections import Acceptor
from triton_omni.serving.openai.http.uploads import Uploads
from triton_omni.serving.openai.wire.errors import STATUSES
from triton_omni.settings import Settings
from triton_omni.settings.addresses import grpc_target, with_port
from triton_omni.settings.triton_args import read_triton_args

_FLUSH_S = 10  # Slow clients get this long to read the last answers, after Triton has drained.
_TICK_S = 0.1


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
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # The client is told of its bad form.
    MultiPartParser.spool_max_size = 0  # Files stay in memory, within the budget, and take no descriptors.
    for status in STATUSES:  # An alert cannot see the first increase of a counter that is new.
        metrics.record(Metric.OPENAI_ERRORS_TOTAL, 0, status=str(status))
    channel = TritonChannel(grpc_target(settings, triton_args), read_triton_args(triton_args))
    app = create_app(settings, channel, ready, stop, metrics)
    on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    guarded = AccessControl(app, api_key, on_loopback, settings.allowed_origin, metrics)
    with closing(channel), serve_http(noting_arrivals(guarded), settings, listener, stop):
        yield channel


@contextmanager
def serve_http(
    app: ASGIApp, settings: Settings, listener: socket.socket, stop: threading.Event
) -> Iterator[Uploads]:
    """Run `app` on a thread of its own, within the limits on connections and bodies."""
    uploads, finished = Uploads(app, settings), threading.Event()
    config = uvicorn.Config(
        uploads,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # Every request is logged where it ends.
        server_header=False,
        timeout_graceful_shutdown=_FLUSH_S,
    )
    config.load()  # A failure on this thread ends the start.
    server = uvicorn.Server(config)
    acceptor = Acceptor(server, settings)

    async def serve() -> None:
        serving = asyncio.create_task(server.serve(sockets=[]))
        with listener:
            accepting = asyncio.create_task(acceptor.run(listener))
            while not finished.is_set():
                acceptor.close_stalled()
                if stop.is_set():
                    uploads.close()
                await asyncio.sleep(_TICK_S)
            accepting.cancel()
            await asyncio.wait([accepting])
        uploads.close()
        server.should_exit = True
        await serving

    thread = spawn("openai-routes", asyncio.run, serve())
    try:
        yield uploads
    finally:
        finished.set()
        thread.join(_FLUSH_S + 5)


def local_address(listener: socket.socket, port: int) -> str:
    """Return the address at which this machine reaches `port` on the listener's host."""
    host = listener.getsockname()[0]
    return with_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
