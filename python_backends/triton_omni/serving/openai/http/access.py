"""Middleware that decides who may call, from the headers alone, before any of the body is read."""

import hmac
import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triton_omni.api.errors import SetupError, quote
from triton_omni.runtime.metrics import Metrics
from triton_omni.serving.openai.http.arrival import ID_HEADER
from triton_omni.serving.openai.wire.errors import ApiError

_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Otherwise a browser could mix the scripts of two versions.
}
_DEFAULT_PORTS = {"http": 80, "https": 443}


class AccessControl:
    def __init__(
        self, app: ASGIApp, api_key: str | None, on_loopback: bool, origins: Iterable[str], metrics: Metrics
    ) -> None:
        self._app, self._api_key, self._on_loopback, self._metrics = app, api_key, on_loopback, metrics
        self._origins = [_as_browsers_send(origin) for origin in origins]
        # CORS wraps the checks: a preflight carries no key, and a page must be able to read a refusal.
        self._with_cors = CORSMiddleware(
            self._call_if_allowed,
            allow_origins=self._origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),  # OpenAI's SDKs add headers of their own.
            expose_headers=("Retry-After", "x-should-retry", ID_HEADER),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        app = (
            self._with_cors if Headers(scope=scope).get("origin") in self._origins else self._call_if_allowed
        )
        await app(scope, receive, send_with_headers)

    async def _call_if_allowed(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        # The playground's files hold nothing private, and the page must load to ask for the key.
        if scope["path"] not in ("/", "/health") and not scope["path"].startswith("/playground/"):
            try:
                self._check(Headers(scope=scope))
            except ApiError as error:
                app = error.response(scope, self._metrics)
        await app(scope, receive, send)

    def _check(self, headers: Headers) -> None:
        # A browser never adds the key by itself, so it is proof enough, whatever a proxy did to Host.
        if self._api_key is not None:
            _check_key(headers, self._api_key)
            return

        host, origin = headers.get("host", "localhost"), headers.get("origin")
        # Any page may post a form to a loopback port, and the browser names that page in Origin.
        allowed = origin is None or origin.partition("://")[2] == host or origin in self._origins
        if not allowed and headers.get("sec-fetch-site") != "same-origin":  # A proxy may change Host.
            message = (
                f"Origin is {quote(origin)}, but Host is {quote(host)}: other sites may not call, unless "
                "--allowed-origin names them. Behind a proxy that changes Host, set --api-key"
            )
            raise ApiError(403, "forbidden_origin", message)
        if self._on_loopback and not _cannot_be_rebound(host):
            advice = "use localhost or an IP address, or set --api-key to allow any name, such as a proxy's"
            raise ApiError(403, "forbidden_host", f"Host is {quote(host)}: {advice}")


def _check_key(headers: Headers, api_key: str) -> None:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if not hmac.compare_digest(key.strip().encode(), api_key.encode()) or scheme.lower() != "bearer":
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def _as_browsers_send(origin: str) -> str:
    """Normalise an origin. One copied from an address bar ends in a slash, and would never match."""
    pattern = r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:.]+\])(?::(\d{1,5}))?/?"
    if not (match := re.fullmatch(pattern, origin.lower(), re.ASCII)):
        form = "SCHEME://HOST or SCHEME://HOST:PORT in ASCII, with no path or wildcard"
        raise SetupError(f"allowed_origin is {quote(origin)}: must be {form}, such as http://localhost:3000")
    scheme, host, port = match.groups()
    is_default = port is None or int(port) == _DEFAULT_PORTS.get(scheme)
    return f"{scheme}://{host}" if is_default else f"{scheme}://{host}:{int(port)}"


def _cannot_be_rebound(host: str) -> bool:
    """In DNS rebinding, a site points its own name at 127.0.0.1 to count as the same origin."""
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
