"""Limits on request bodies: a cap on each one's size, a byte budget that all share, and a stall timer."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triton_omni.api.errors import Overloaded
from triton_omni.serving.openai.http.body import largest_body
from triton_omni.serving.openai.wire.errors import ApiError, translate, unavailable
from triton_omni.settings import Settings

_MIN_BYTES_PER_S = 8 << 10
# The minimum rate rises with the size, or a trickle could keep hundreds of megabytes in memory for hours.
# A steady upload that takes less than this long is always fast enough for its size.
_LONGEST_S = 1800


class StallTimer:
    """Measures how far a connection's client lags behind a minimum rate. Being ahead earns it no credit."""

    def __init__(self) -> None:
        self.requests = 0  # With pipelining, the next request can begin before the last has returned.
        self.awaits_body = False
        self.restart()

    @property
    def lag_s(self) -> float:
        """The lag is zero while a request is being served, as the server then expects nothing."""
        return 0 if self.requests and not self.awaits_body else time.monotonic() - self._on_time_until

    def restart(self) -> None:
        self._on_time_until, self._received = time.monotonic(), 0

    def record(self, count: int) -> None:
        min_rate = max(_MIN_BYTES_PER_S, self._received / _LONGEST_S)
        self._on_time_until = min(time.monotonic(), self._on_time_until + count / min_rate)
        self._received += count


@dataclass(eq=False)
class Upload:
    size: int = 0
    complete: bool = False
    # This makes the error. A stored one would form a cycle with its traceback, whose frames hold the body.
    refusal: Callable[[], ApiError] | None = None
    reading: asyncio.Future[Message] | None = None

    def refuse(self, refusal: Callable[[], ApiError]) -> None:
        """Release the body's share of the budget, and wake the route if it is waiting for more."""
        self.size, self.refusal = 0, self.refusal or refusal
        if self.reading:
            self.reading.cancel()

    def raise_if_refused(self) -> None:
        if self.refusal:
            raise self.refusal()


class Uploads:
    """Middleware that raises a refusal in the route that reads the body.

    A body counts against the budget until its response ends. One eighth is reserved for small bodies.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._timeout_s = app, settings.read_timeout_s
        self._largest = largest_body(settings)
        self._budget = settings.body_budget_bytes or 2 * self._largest
        self._large_budget = self._budget - self._budget // 8
        self._size_cap = min(self._largest, self._large_budget)  # No retry would help a larger body.
        self.in_flight: list[Upload] = []  # oldest first
        self._closed = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload, timer = Upload(), scope["state"]["stall_timer"]
        if self._closed:
            upload.refuse(_shutting_down)
        elif int(Headers(scope=scope).get("content-length", 0)) > self._size_cap:
            upload.refuse(self._too_large)

        async def receive_within_limits() -> Message:
            return await (receive() if upload.complete else self._read(upload, receive, timer))

        self.in_flight.append(upload)
        timer.requests += 1
        timer.restart()
        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self.in_flight.remove(upload)
            timer.requests -= 1
            timer.restart()

    def close(self) -> None:
        """Refuse every body that has not arrived in full. Call this on the event loop."""
        self._closed = True
        for upload in self.in_flight:
            if not upload.complete:
                upload.refuse(_shutting_down)

    def charge(self, upload: Upload, count: int) -> None:
        """Add `count` bytes to a body. If they do not fit, refuse either that body or younger ones.

        A large body takes room from younger large ones that are still arriving. If the one that grew last
        were always refused, uploads that are retried could make each other fail for ever.
        """
        upload.size += count
        if upload.size > self._size_cap:  # A chunked body declares no length.
            upload.refuse(self._too_large)
            return
        large = [each for each in self.in_flight if each.size > self._budget // 256]
        excess = max(_total(self.in_flight) - self._budget, _total(large) - self._large_budget)
        younger = large[large.index(upload) + 1 :] if upload in large else []
        arriving = [each for each in younger if not each.complete]
        if excess > _total(arriving):
            upload.refuse(self._overloaded)
            return
        while excess > 0:
            excess -= arriving[-1].size
            arriving.pop().refuse(self._overloaded)

    async def _read(self, upload: Upload, receive: Receive, timer: StallTimer) -> Message:
        upload.raise_if_refused()
        upload.reading = reading = asyncio.ensure_future(receive())
        timer.awaits_body = True
        try:
            done, _ = await asyncio.wait([reading], timeout=self._timeout_s - timer.lag_s)
        finally:
            reading.cancel()
            upload.reading, timer.awaits_body = None, False
        if not done:
            upload.refuse(self._too_slow)
        upload.raise_if_refused()
        message = reading.result()
        timer.record(count := len(message.get("body", b"")))
        self.charge(upload, count)
        upload.raise_if_refused()
        upload.complete = not message.get("more_body")
        return message

    def _too_large(self) -> ApiError:
        by_budget = self._size_cap < self._largest
        names = "body_budget_bytes" if by_budget else "max_images, max_image_bytes and max_text_bytes"
        message = f"the body is over the limit of {self._size_cap} bytes, which follows from {names}"
        return ApiError(413, "request_too_large", message)

    def _too_slow(self) -> ApiError:
        message = f"the body stalled or came too slowly, and read_timeout_s, {self._timeout_s:g}, ran out"
        return ApiError(408, "request_timeout", message, headers={"Connection": "close"})

    def _overloaded(self) -> ApiError:
        # The connection stays open: closing it would reset a client that is still sending, before it reads.
        message = f"the bodies in flight have used up body_budget_bytes, {self._budget:d}"
        return translate(Overloaded(message), {})


def _shutting_down() -> ApiError:
    return unavailable("the server is shutting down")


def _total(uploads: list[Upload]) -> int:
    return sum(upload.size for upload in uploads)
