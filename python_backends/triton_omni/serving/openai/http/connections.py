"""Accepts connections up to a limit, and closes those that stall.

asyncio's own server accepts until the process has no descriptors left. uvicorn's limit_concurrency counts no
TLS handshake and closes nothing, and its timeout_keep_alive ends at the first byte of the next request.
"""

import asyncio
import fcntl
import logging
import resource
import socket
import struct
import termios
from contextlib import suppress

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from triton_omni.serving.common.log import RepeatedWarning
from triton_omni.serving.openai.http.uploads import StallTimer
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 1024  # This bounds memory: a connection with TLS takes a quarter of a megabyte.
_SPARE_DESCRIPTORS = 128  # The launcher needs these to watch, call and restart Triton.
_BACKLOG = 2048
_RETRY_S = 0.05
_UNREAD_TIMEOUTS = 20  # This is generous, as a client may well be busy with one event of a stream.
# At the limit, a client is evicted once it lags by the first time, or has read nothing for the second.
_GRACE_S, _UNREAD_GRACE_S = 1, 10
_LAST_DATA_SENT = struct.Struct("44xI")  # the field of Linux's tcp_info, in milliseconds


class Acceptor:
    def __init__(self, server: uvicorn.Server, settings: Settings) -> None:
        self._server, self._timeout_s = server, settings.read_timeout_s
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # Each connection may hold a second descriptor, for one of the playground's files.
        room = max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2) // 2
        self._limit = min(room, max(_MAX_CONNECTIONS, 2 * settings.max_requests))
        self._connections: list[_Connection] = []
        self._warning = RepeatedWarning(_log)

    async def run(self, listener: socket.socket) -> None:
        """Accept until cancelled. While every connection is being served, new ones wait in the kernel."""
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        try:
            while True:
                await asyncio.sleep(0 if self._make_room() and await self._accept(listener) else _RETRY_S)
        finally:
            for connection in self._connections:
                if not connection.timer.requests:  # TLS would wait for an idle client's close_notify.
                    connection.shut_down(socket.SHUT_RD)

    def close_stalled(self) -> None:
        """Enforce the read timeout where no route reads: on headers, and on the rest of a refused body."""
        for connection in self._connections:
            if not connection.timer.requests and connection.timer.lag_s > self._timeout_s:
                connection.close()

    async def _accept(self, listener: socket.socket) -> bool:
        try:
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
            self._connections.append(_Connection(client, self._server, self._timeout_s))
        except OSError as error:
            self._warning.log("the OpenAI port cannot accept a connection: %s", error.strerror)
            return False
        return True

    def _make_room(self) -> bool:
        """One connection over the limit is accepted, as nothing else shows that a client is waiting."""
        self._connections = [each for each in self._connections if each.socket.fileno() >= 0]
        if len(self._connections) <= self._limit:
            return True
        self._warning.log(
            "the OpenAI port is at its limit of %d connections; it closes idle ones, or lets new ones wait",
            self._limit,
        )
        for connection in sorted(self._connections, key=lambda each: -each.timer.lag_s):
            with suppress(OSError):
                if connection.may_be_evicted():
                    connection.shut_down(socket.SHUT_RDWR)
                    self._connections.remove(connection)
                    return True
        return False


class _Connection:
    """An accepted socket, which is handed to uvicorn after any TLS handshake."""

    def __init__(self, client: socket.socket, server: uvicorn.Server, timeout_s: float) -> None:
        self.socket, self.timer = client, StallTimer()
        # Without this timeout, a client that never reads would keep its share of the body budget for ever.
        unread_ms = round(min(1000 * _UNREAD_TIMEOUTS * timeout_s, 2**31 - 1))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, unread_ms)
        self._transport: asyncio.Transport | None = None
        self._handshake = asyncio.create_task(self._hand_over(server, timeout_s))

    def may_be_evicted(self) -> bool:
        if not self._is_sending():
            return self.timer.lag_s >= _GRACE_S
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_SENT.size)
        return bool(_LAST_DATA_SENT.unpack(info)[0] >= 1000 * _UNREAD_GRACE_S)

    def close(self) -> None:
        """Close the connection once the client has read what is left of its answer."""
        if self._transport and not self._transport.is_closing():
            self._transport.close()

    def shut_down(self, how: int) -> None:
        """asyncio then reads the end of the stream and closes the socket, even during a handshake."""
        with suppress(OSError):
            self.socket.shutdown(how)

    def _is_sending(self) -> bool:
        if not self._transport:
            return False
        buffered = not self._transport.is_closing() and self._transport.get_write_buffer_size()
        return bool(buffered) or any(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))

    async def _hand_over(self, server: uvicorn.Server, timeout_s: float) -> None:
        protocol, tls = _TimedProtocol(server, self.timer), server.config.ssl
        with suppress(OSError):  # The client learns of a failed handshake, and asyncio closes the socket.
            self._transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol, self.socket, ssl=tls, ssl_handshake_timeout=timeout_s if tls else None
            )
            self.timer.restart()


class _TimedProtocol(H11Protocol):
    """Credits the timer with the bytes that no route sees. `Uploads` finds it in the request's state."""

    def __init__(self, server: uvicorn.Server, timer: StallTimer) -> None:
        super().__init__(server.config, server.server_state, {"stall_timer": timer})
        self._stall_timer = timer

    def data_received(self, data: bytes) -> None:
        if not self._stall_timer.requests:
            self._stall_timer.record(len(data))
        super().data_received(data)
