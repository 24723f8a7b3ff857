"""Calls a server over whichever of Triton's two protocols its port speaks."""

import base64
import json
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import numpy as np

from triton_omni.client.over_http import HttpTransport
from triton_omni.errors import SetupError, StageFailed, quote
from triton_omni.request import parse_request
from triton_omni.result import Result, Update, to_update
from triton_omni.sources import Source, read_sources

if TYPE_CHECKING:
    from triton_omni.client.over_grpc import GrpcTransport


class Client:
    """A triton-omni server at `HOST:PORT`, its HTTP or its gRPC port. Threads may share a client."""

    def __init__(self, url: str = "127.0.0.1:8001") -> None:
        try:
            parts = urlsplit(url if "://" in url else f"//{url}")
            if parts.scheme not in ("", "http", "grpc") or parts.path.strip("/"):
                raise ValueError
            if not (parts.hostname and parts.port):
                raise ValueError
        except ValueError:
            raise SetupError(f"url is {quote(url)}: must be HOST:PORT") from None
        self._address, self._scheme = parts.netloc, parts.scheme

    def generate(
        self,
        text_input: str,
        images: Source | Iterable[Source] | None = None,
        *,
        on_update: Callable[[Update], object] | None = None,
        **inputs: object,
    ) -> Result:
        """Run one request. `inputs` are the Triton model's. An exception in `on_update` cancels it."""
        request = parse_request({**inputs, "text_input": text_input})
        given = request.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        given = {name: value for name, value in given.items() if value != []}
        pieces = []
        with closing(self._transport().stream(given, read_sources(images))) as responses:
            for response in responses:
                info = json.loads(response["info"])
                pieces.append(response["text_output"])
                if info["event"] == "done":
                    del info["event"]
                    latent = np.array(response["latent"], np.float32).reshape(info["latent_shape"])
                    return Result("".join(pieces), base64.b64decode(response["image"]), latent, info)
                if on_update:
                    on_update(to_update(info, pieces[-1]))
        raise StageFailed(f"the server at {self._address} ended the stream without an answer")

    def check_health(self, timeout_s: float = 10) -> None:
        """Raise `RequestError` or `ConnectionError` unless the coordinator and every stage answer."""
        self._transport().check_health(timeout_s)

    def _transport(self) -> "HttpTransport | GrpcTransport":
        http = HttpTransport(self._address)
        self._scheme = self._scheme or ("http" if http.is_spoken() else "grpc")
        if self._scheme == "http":
            return http
        from triton_omni.client.over_grpc import GrpcTransport  # keeps gRPC out of Triton's own processes

        return GrpcTransport(self._address)
