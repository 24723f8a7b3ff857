"""Closes a connection that stalls while no route is reading from it, or that takes nothing of its answer."""

import asyncio
import fcntl
import socket
import struct
import termios
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from triton_omni.serving.openai.http.pace import Pace

_UNREAD_TIMEOUTS = 20  # generous, as a client may well be busy with one event of a stream
# At the limit of connections:
_GRACE_S = 1  # for a client that has only just connected
_UNREAD_GRACE_S = 10  # for one that takes nothing of its answer
_LAST_DATA_SENT = struct.Struct("44xI")  # in Linux's tcp_info, in milliseconds


class Connection(H11Protocol):
    """The timeout covers the headers, and the rest of a body that was refused, which uvicorn reads and drops.

    uvicorn's own timeout_keep_alive starts only after a response, and the next byte cancels it for good.
    """

    def __init__(self, timeout_s: float, **options: Any) -> None:
        super().__init__(**options)
        self._timeout_s, self._pace, self._since = timeout_s, Pace(timeout_s), self.loop.time()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def stalled_s(self) -> float:
        """How far the client is behind with its next request, which is not at all while one is served."""
        if self._has_request() and (self.cycle.response_started or not self.cycle.more_body):
            return 0
        return self._timeout_s - self._pace.left_s + self.loop.time() - self._since

    def evict(self, client: socket.socket) -> bool:
        """Close it now, even in a TLS handshake, if it stalls in sending a request or in taking an answer."""
        with suppress(OSError):
            if self._is_sending(client):
                if _since_last_sent_s(client) < _UNREAD_GRACE_S:
                    return False
            elif self.stalled_s < _GRACE_S:
                return False
            client.shutdown(socket.SHUT_RDWR)  # asyncio then meets the end, and closes it
        return True

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._socket = transport.get_extra_info("socket")
        # Or an answer that nobody reads would keep its body's share of the budget for ever.
        unread_ms = round(min(1000 * _UNREAD_TIMEOUTS * self._timeout_s, 2**31 - 1))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, unread_ms)
        self._begin_to_wait()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._pace.record(len(data), self.loop.time() - self._since)
        self._set_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._begin_to_wait()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_timer()

    def shutdown(self) -> None:
        super().shutdown()
        if self.transport.is_closing():
            with suppress(OSError):  # TLS would wait for a farewell that an idle client never sends
                self._socket.shutdown(socket.SHUT_RD)

    def _is_sending(self, client: socket.socket) -> bool:
        if not self.transport:
            return False
        buffered = not self.transport.is_closing() and self.transport.get_write_buffer_size()
        return bool(buffered) or any(fcntl.ioctl(client, termios.TIOCOUTQ, bytes(4)))

    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _begin_to_wait(self) -> None:
        self._pace = Pace(self._timeout_s)
        self._set_timer()

    def _set_timer(self) -> None:
        self._cancel_timer()
        self._since = self.loop.time()
        if not self._has_request() and not self.transport.is_closing():
            self._timer = self.loop.call_later(self._pace.left_s, self.transport.close)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


def _since_last_sent_s(client: socket.socket) -> float:
    info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_SENT.size)
    return float(_LAST_DATA_SENT.unpack(info)[0] / 1000)
