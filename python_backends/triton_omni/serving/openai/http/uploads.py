"""Lets a body arrive only within the limits on its size, on all bodies together, and on time."""

import asyncio
import time
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triton_omni.api.errors import Overloaded
from triton_omni.serving.openai.http.body import largest_body
from triton_omni.serving.openai.http.budget import BodyBudget
from triton_omni.serving.openai.http.pace import Pace
from triton_omni.serving.openai.wire.errors import ApiError, translate, unavailable
from triton_omni.settings import Settings

# A stored exception would form a cycle with its traceback, whose frames hold the body.
_Refusal = Callable[[], ApiError]


class Uploads:
    """A refusal is raised in the route that reads the body. Bytes are charged until the response ends."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._timeout_s = app, settings.read_timeout_s
        self._largest = largest_body(settings)
        self.budget: BodyBudget[_Upload] = BodyBudget(settings.body_budget_bytes or 2 * self._largest)
        self._limit = min(self._largest, self.budget.large_capacity)  # no retry would help a larger one
        self._uploads: set[_Upload] = set()
        self._closed = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = _Upload(receive, Pace(self._timeout_s))
        if self._closed:
            upload.refuse(_shutting_down)
        elif int(Headers(scope=scope).get("content-length", 0)) > self._limit:
            upload.refuse(self._too_large)

        async def receive_within_limits() -> Message:
            return await (receive() if upload.complete else self._read(upload))

        self._uploads.add(upload)
        self.budget.open(upload)
        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self.budget.release(upload)
            self._uploads.remove(upload)

    def close(self) -> None:
        """Refuse every body that has not arrived in full. Call it on the event loop."""
        self._closed = True
        for upload in self._uploads:
            upload.refuse(_shutting_down)

    async def _read(self, upload: "_Upload") -> Message:
        message = await upload.next_message()
        if message is None:
            raise self._too_slow()
        if upload.size > self._limit:  # a chunked body declares no length
            raise self._too_large()
        for refused in self.budget.charge(upload, len(message.get("body", b"")), last=upload.complete):
            refused.refuse(self._overloaded)
        upload.raise_if_refused()
        return message

    def _too_large(self) -> ApiError:
        by_budget = self._limit < self._largest
        names = "body_budget_bytes" if by_budget else "max_images, max_image_bytes and max_text_bytes"
        message = f"the body is over the limit of {self._limit} bytes, which follows from {names}"
        return ApiError(413, "request_too_large", message)

    def _too_slow(self) -> ApiError:
        message = f"the body stalled or came too slowly, and read_timeout_s, {self._timeout_s:g}, ran out"
        return ApiError(408, "request_timeout", message, headers={"Connection": "close"})

    def _overloaded(self) -> ApiError:
        # The connection stays open: closing it would reset a client that is still sending, before it reads.
        message = f"the bodies in flight have used up body_budget_bytes, {self.budget.capacity:d}"
        return translate(Overloaded(message), {})


def _shutting_down() -> ApiError:
    return unavailable("the server is shutting down")


class _Upload:
    """One body, for which a wait can be cut short from outside."""

    def __init__(self, receive: Receive, pace: Pace) -> None:
        self.size, self.complete = 0, False
        self._receive, self._pace = receive, pace
        self._refusal: _Refusal | None = None
        self._reading: asyncio.Future[Message] | None = None

    def refuse(self, refusal: _Refusal) -> None:
        self._refusal = self._refusal or refusal
        if self._reading:
            self._reading.cancel()

    def raise_if_refused(self) -> None:
        if self._refusal:
            raise self._refusal()

    async def next_message(self) -> Message | None:
        """None if the client is too slow. Only the time spent waiting for it counts."""
        self.raise_if_refused()
        began = time.monotonic()
        self._reading = reading = asyncio.ensure_future(self._receive())
        try:
            done, _ = await asyncio.wait([reading], timeout=self._pace.left_s)
        finally:
            reading.cancel()
            self._reading = None
        self.raise_if_refused()
        if not done:
            return None
        message = reading.result()
        count = len(message.get("body", b""))
        self._pace.record(count, time.monotonic() - began)
        self.size += count
        self.complete = not message.get("more_body")
        return message
