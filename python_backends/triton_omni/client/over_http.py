"""Triton's generate endpoints."""

import base64
import http.client
import json
import ssl
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from triton_omni.api import images
from triton_omni.api.errors import parse_error, quote
from triton_omni.api.request import HEALTH
from triton_omni.client.endpoint import Endpoint, with_advice

_CONNECT_TIMEOUT_S = 5
_PAGE_BYTES = 1 << 16
_TRITONS_STATUSES = (400, 404, 500, 501, 503)  # any other is a proxy's, or a refusal of the caller
_ANOTHER_SERVER = "it is not a triton-omni server, or a proxy answered in its place"


class HttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def is_spoken(self) -> bool:
        """A gRPC port answers HTTP/1 with bytes that are no status line, or hangs up."""
        with self._connection(_CONNECT_TIMEOUT_S) as connection:
            try:
                connection.request("GET", "/v2/health/live")
                connection.getresponse()
            except (http.client.HTTPException, ConnectionError):
                return False
        return True

    def stream(
        self, model: str, inputs: dict[str, Any], sources: list[bytes], samples: int
    ) -> Generator[dict[str, Any], None, None]:
        if files := [_as_text(source, f"images[{index}]") for index, source in enumerate(sources)]:
            inputs = {**inputs, "images": files}
        if samples > 1:
            inputs = {**inputs, "n": samples}
        if "mask" in inputs:
            inputs = {**inputs, "mask": _as_text(inputs["mask"], "mask")}
        # No timeout here: the server ends the request at its deadline.
        with self._post(f"{model}/generate_stream", inputs, None) as response:
            if response.headers.get_content_type() != "text/event-stream":
                raise ConnectionError(_ANOTHER_SERVER)
            for line in response:
                if line.startswith(b"data:"):
                    yield _checked(line.removeprefix(b"data:"))

    def check_health(self, model: str, timeout_s: float) -> None:
        with self._post(f"{model}/generate", {"message": HEALTH.decode()}, timeout_s) as response:
            if "reply" not in _as_object(response.read(_PAGE_BYTES)):
                raise ConnectionError(_ANOTHER_SERVER)

    @contextmanager
    def _post(self, route: str, body: object, timeout_s: float | None) -> Iterator[http.client.HTTPResponse]:
        path = f"{self._endpoint.path}/v2/models/{route}"
        headers = {**self._endpoint.headers, "content-type": "application/json"}
        with self._connection(timeout_s) as connection:
            # A proxy that refuses a large body hangs up before its end, and has said why.
            with suppress(ConnectionError, ssl.SSLEOFError):
                connection.request("POST", path, json.dumps(body).encode(), headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise _failure(response)
                yield response

    @contextmanager
    def _connection(self, timeout_s: float | None) -> Iterator[http.client.HTTPConnection]:
        try:
            with closing(_new_connection(self._endpoint)) as connection:
                connection.connect()
                connection.sock.settimeout(timeout_s)
                yield connection
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise ConnectionError(with_advice(str(error), self._endpoint, "http")) from None


def _as_text(source: bytes, field: str) -> str:
    file = images.unwrap(source, field)
    return file.decode(errors="replace") if images.is_url(file) else base64.b64encode(file).decode()


def _new_connection(endpoint: Endpoint) -> http.client.HTTPConnection:
    if not endpoint.has_tls:
        return http.client.HTTPConnection(endpoint.address, timeout=_CONNECT_TIMEOUT_S)
    context = ssl.create_default_context(cadata=endpoint.authorities)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in gRPC, the file need not hold a root
    context.set_alpn_protocols(["http/1.1"])
    return http.client.HTTPSConnection(endpoint.address, timeout=_CONNECT_TIMEOUT_S, context=context)


def _failure(response: http.client.HTTPResponse) -> Exception:
    error = _as_object(response.read(_PAGE_BYTES).strip().removeprefix(b"data:")).get("error")
    if isinstance(error, str) and response.status in _TRITONS_STATUSES:
        return parse_error(error)
    status = f"status {response.status} {http.client.responses.get(response.status, '')}".strip()
    return ConnectionError(f"{status}: {quote(error, 200)}" if isinstance(error, str) else status)


def _as_object(body: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(body), dict):
            return value
    return {}


def _checked(body: bytes) -> dict[str, Any]:
    outputs: dict[str, Any] = json.loads(body)
    if "error" in outputs:
        raise parse_error(str(outputs["error"]))
    return outputs
