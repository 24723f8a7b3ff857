"""Accepts connections up to a limit, at which those that stall make room for new ones.

asyncio's own server accepts until the process has no descriptors left, and uvicorn's limit_concurrency counts
no TLS handshake and closes nothing.
"""

import asyncio
import logging
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from triton_omni.serving.common.log import RepeatedWarning
from triton_omni.serving.openai.http.connection import Connection
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

_MOST = 1024  # for memory: one with TLS takes a quarter of a megabyte
_SPARE_DESCRIPTORS = 128  # for watching Triton, calling it and starting it again
_BACKLOG = 2048
_RETRY_S = 0.05


def connection_limit(settings: Settings) -> int:
    """Each may hold a second descriptor, for one of the playground's files."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    room = max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2) // 2
    return min(room, max(_MOST, 2 * settings.max_requests))


class Acceptor:
    def __init__(
        self, new_connection: Callable[[], Connection], tls: ssl.SSLContext | None, settings: Settings
    ) -> None:
        self._new_connection, self._tls = new_connection, tls
        self._limit = connection_limit(settings)
        self._handshake_s = settings.read_timeout_s if tls else None
        self._open: dict[socket.socket, Connection] = {}
        self._handshakes: set[asyncio.Task[None]] = set()
        self._warning = RepeatedWarning(_log)

    async def run(self, listener: socket.socket) -> None:
        """Until it is cancelled. While every connection is being served, new ones wait in the kernel."""
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        try:
            while True:
                await asyncio.sleep(0 if self._make_room() and await self._accept(listener) else _RETRY_S)
        finally:
            for handshake in self._handshakes:
                handshake.cancel()

    async def _accept(self, listener: socket.socket) -> bool:
        try:
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError as error:
            self._warning.log("the OpenAI port cannot accept a connection: %s", error.strerror)
            return False
        self._open[client] = connection = self._new_connection()
        self._handshakes.add(handshake := asyncio.create_task(self._hand_over(client, connection)))
        handshake.add_done_callback(self._handshakes.discard)
        return True

    async def _hand_over(self, client: socket.socket, connection: Connection) -> None:
        with suppress(OSError):  # a handshake that fails is the client's affair, and asyncio closes it
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, client, ssl=self._tls, ssl_handshake_timeout=self._handshake_s
            )

    def _make_room(self) -> bool:
        """One over the limit is let in, as only that shows that anybody wants to come in."""
        self._open = {client: each for client, each in self._open.items() if client.fileno() >= 0}
        if len(self._open) <= self._limit:
            return True
        self._warning.log(
            "the OpenAI port is at its limit of %d connections; it closes idle ones, or lets new ones wait",
            self._limit,
        )
        for client, connection in sorted(self._open.items(), key=lambda item: -item[1].stalled_s):
            if connection.evict(client):
                del self._open[client]
                return True
        return False
