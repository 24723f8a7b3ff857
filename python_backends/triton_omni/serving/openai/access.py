"""Who may call. Decided from the headers alone, before any of the body is read."""

import hmac
import ipaddress

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triton_omni.errors import quote
from triton_omni.serving.openai.errors import ApiError

_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or a browser would mix the scripts of two versions
}


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, on_loopback: bool) -> None:
        self._app, self._api_key, self._on_loopback = app, api_key, on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        app = self._app
        # The playground's files hold nothing private, and the page must load to ask for the key.
        if scope["path"] != "/" and not scope["path"].startswith("/playground/"):
            try:
                self._check(Headers(scope=scope))
            except ApiError as error:
                app = error.response()
        await app(scope, receive, send_with_headers)

    def _check(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        # Any page may post a form to a loopback port. The browser says which page it was.
        same_origin = origin is None or origin.partition("://")[2] == host
        if not same_origin and headers.get("sec-fetch-site") != "same-origin":  # a proxy may change Host
            raise ApiError(403, "forbidden_origin", f"Origin is {quote(origin)}: other sites may not call")

        if self._api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not hmac.compare_digest(key.strip().encode(), self._api_key.encode()) or (
                scheme.lower() != "bearer"
            ):
                message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
                raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
        elif self._on_loopback and not _cannot_be_rebound(host):
            advice = "use localhost or an IP address, or set --api-key to allow any name"
            raise ApiError(403, "forbidden_host", f"Host is {quote(host)}: {advice}")


def _cannot_be_rebound(host: str) -> bool:
    """A site that points its own DNS name at 127.0.0.1 would count as the same origin."""
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
