"""Triton's HTTP service."""

import base64
import http.client
import json
import ssl
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from triton_omni.api import images
from triton_omni.api.errors import StageFailed, parse_error, quote
from triton_omni.api.request import HEALTH
from triton_omni.api.tensors import binary_tensor
from triton_omni.client.endpoint import Endpoint, NotLoaded, with_advice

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

    def infer(self, model: str, inputs: dict[str, bytes], timeout_s: float) -> bytes:
        """Return the `reply` of a model that answers once."""
        tensors = {name: binary_tensor(name, value) for name, value in inputs.items()}
        described = [
            {"name": name, "datatype": kind, "shape": [length], "parameters": {"binary_data_size": len(data)}}
            for name, (kind, length, data) in tensors.items()
        ]
        binary = [data for _, _, data in tensors.values()]
        try:
            with self._post(f"{model}/infer", {"inputs": described}, timeout_s, binary) as response:
                body = response.read()
        except StageFailed as error:
            if "unknown model" in error.detail:
                raise NotLoaded(f"{model} is not loaded") from None
            raise
        match _as_object(body):
            case {"outputs": [{"name": "reply", "data": [str(reply)]}]}:
                return reply.encode()
        raise ConnectionError(_ANOTHER_SERVER)

    @contextmanager
    def _post(
        self, route: str, body: object, timeout_s: float | None, binary: Sequence[bytes] = ()
    ) -> Iterator[http.client.HTTPResponse]:
        """`binary` follows the JSON, as in Triton's extension for binary tensors."""
        path, text = f"{self._endpoint.path}/v2/models/{route}", json.dumps(body).encode()
        headers = {**self._endpoint.headers, "content-type": "application/json"}
        if binary:
            headers["content-type"] = "application/octet-stream"
            headers["inference-header-content-length"] = str(len(text))
            headers["content-length"] = str(len(text) + sum(map(len, binary)))
        with self._connection(timeout_s) as connection:
            # A proxy that refuses a large body hangs up before its end, and has said why.
            with suppress(ConnectionError, ssl.SSLEOFError):
                connection.request("POST", path, [text, *binary] if binary else text, headers)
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
