"""Triton's generate endpoints."""

import base64
import http.client
import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from triton_omni import images
from triton_omni.errors import parse_error
from triton_omni.serving.wire import HEALTH

_CONNECT_TIMEOUT_S = 5


class HttpTransport:
    def __init__(self, address: str) -> None:
        self._address = address

    def is_spoken(self) -> bool:
        """A gRPC port answers HTTP/1 with bytes that are no status line, or hangs up."""
        with self._connection(_CONNECT_TIMEOUT_S) as connection:
            try:
                connection.request("GET", "/v2/health/live")
                connection.getresponse()
            except (http.client.HTTPException, ConnectionError):
                return False
        return True

    def stream(self, inputs: dict[str, Any], sources: list[bytes]) -> Generator[dict[str, Any], None, None]:
        if files := [images.unwrap(source, f"images[{index}]") for index, source in enumerate(sources)]:
            inputs = {**inputs, "images": [base64.b64encode(file).decode() for file in files]}
        # No timeout here: the server ends the request at its deadline.
        with self._post("bagel_stream/generate_stream", inputs, None) as response:
            for line in response:
                if line.startswith(b"data:"):
                    yield _checked(line.removeprefix(b"data:"))

    def check_health(self, timeout_s: float) -> None:
        with self._post("bagel_coordinator/generate", {"message": HEALTH.decode()}, timeout_s):
            pass

    @contextmanager
    def _post(self, route: str, body: object, timeout_s: float | None) -> Iterator[http.client.HTTPResponse]:
        with self._connection(timeout_s) as connection:
            connection.request("POST", f"/v2/models/{route}", json.dumps(body).encode())
            with connection.getresponse() as response:
                if response.status != 200:
                    _checked(response.read().strip().removeprefix(b"data:"))
                    raise http.client.HTTPException(f"status {response.status}")
                yield response

    @contextmanager
    def _connection(self, timeout_s: float | None) -> Iterator[http.client.HTTPConnection]:
        try:
            with closing(http.client.HTTPConnection(self._address, timeout=_CONNECT_TIMEOUT_S)) as connection:
                connection.connect()
                connection.sock.settimeout(timeout_s)
                yield connection
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise ConnectionError(
                f"no answer from a triton-omni server at {self._address}: {error}"
            ) from None


def _checked(body: bytes) -> dict[str, Any]:
    outputs: dict[str, Any] = json.loads(body)
    if "error" in outputs:
        raise parse_error(str(outputs["error"]))
    return outputs
