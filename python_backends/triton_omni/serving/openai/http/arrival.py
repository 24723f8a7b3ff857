"""Middleware that records a request's arrival time, id and trace, and returns the id in a header."""

import re
import secrets
import time
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ID_HEADER = "X-Request-Id"

# Triton's models accept these ids. The length leaves room to append a picture's number.
_ID = re.compile(r"[\w.:/=+-]{1,126}", re.ASCII)
_METADATA = re.compile(r"[ -~]{1,512}")  # gRPC refuses metadata with other bytes, or with too many.


@dataclass(frozen=True)
class Arrival:
    time: float
    request_id: str
    trace: tuple[tuple[str, str], ...]  # These are the W3C trace headers, which Triton validates.


def noting_arrivals(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that its routes find an `Arrival` in `request.state.arrival`."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get(ID_HEADER, "")
        request_id = given if _ID.fullmatch(given) else secrets.token_hex(8)
        values = ((name, ",".join(headers.getlist(name))) for name in ("traceparent", "tracestate"))
        trace = tuple((name, value) for name, value in values if _METADATA.fullmatch(value))
        scope.setdefault("state", {})["arrival"] = Arrival(time.monotonic(), request_id, trace)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[ID_HEADER] = request_id
            await send(message)

        await app(scope, receive, send_with_id)

    return call
