"""Calls a server over whichever of Triton's two protocols its port speaks."""

import math
import os
import random
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from triton_omni.api.errors import Overloaded, SetupError, StageFailed, quote
from triton_omni.api.interface import Bagel, OnUpdate
from triton_omni.api.names import DEFAULT_NAME, checked_name
from triton_omni.api.request import parse_request
from triton_omni.api.result import Result
from triton_omni.client.endpoint import read_endpoint
from triton_omni.client.over_http import HttpTransport
from triton_omni.client.responses import Outputs, ResponseReader

if TYPE_CHECKING:
    from triton_omni.client.over_grpc import GrpcTransport

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
_jitter = random.SystemRandom()  # seeded or forked callers must not come back in step


class Client(Bagel):
    """A triton-omni server at `HOST:PORT`, its HTTP or its gRPC port. Threads may share a client."""

    def __init__(
        self,
        url: str = "127.0.0.1:8001",
        *,
        name: str = DEFAULT_NAME,
        retry_s: float = 0,
        ca_file: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """For up to `retry_s` seconds, `generate` waits and tries again when the server is `Overloaded`.

        An `https://` or `grpcs://` URL has TLS, and trusts `ca_file` if given. Every call carries `headers`.
        """
        if not (isinstance(retry_s, int | float) and 0 <= retry_s < math.inf):
            raise SetupError(f"retry_s is {quote(retry_s)}: must be a finite number of seconds, 0 or more")
        self._name, self._retry_s = checked_name(name), retry_s
        self._endpoint = read_endpoint(url, ca_file, headers)
        self._address, self._scheme = self._endpoint.address, self._endpoint.protocol
        self._grpc: GrpcTransport | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_grpc": None}  # a channel cannot be pickled

    def _generate(
        self,
        inputs: dict[str, object],
        files: list[bytes],
        mask: bytes | None,
        samples: int,
        on_update: OnUpdate | None,
    ) -> list[Result]:
        given = parse_request(inputs).given() | ({} if mask is None else {"mask": mask})
        give_up_at, pause_s = time.monotonic() + self._retry_s, _FIRST_PAUSE_S
        while True:
            reader, results, may_repeat = ResponseReader(), dict[int, Result](), True
            try:
                with closing(self._stream(given, files, samples)) as responses:
                    for sample, event in map(reader.read, responses):
                        if isinstance(event, Result):
                            results[sample] = event
                            if len(results) == samples:
                                return [results[each] for each in range(samples)]
                        elif event and on_update:  # which must not get a text or a step twice
                            only_queued, may_repeat = may_repeat and event.event == "queued", False
                            on_update(event)  # if it raises `Overloaded`, that is not this server's
                            may_repeat = only_queued
                raise StageFailed(f"the server at {self._address} ended the stream without an answer")
            except Overloaded:
                left_s = give_up_at - time.monotonic()
                if not may_repeat or left_s <= 0:
                    raise
            time.sleep(min(_jitter.uniform(pause_s / 2, pause_s), left_s))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def check_health(self, timeout_s: float = 10) -> None:
        """Raise `RequestError` or `ConnectionError` unless the coordinator and every stage answer."""
        with self._transport() as transport:
            transport.check_health(f"{self._name}_coordinator", timeout_s)

    def _stream(
        self, inputs: dict[str, object], files: list[bytes], samples: int
    ) -> Generator[Outputs, None, None]:
        with self._transport() as transport:
            yield from transport.stream(f"{self._name}_stream", inputs, files, samples)

    @contextmanager
    def _transport(self) -> Iterator["HttpTransport | GrpcTransport"]:
        try:
            http = HttpTransport(self._endpoint)
            self._scheme = self._scheme or ("http" if http.is_spoken() else "grpc")
            if self._scheme == "grpc" and self._grpc is None:
                from triton_omni.client.over_grpc import GrpcTransport  # slow to import

                self._grpc = GrpcTransport(self._endpoint)
            yield self._grpc or http
        except ConnectionError as error:
            raise ConnectionError(
                f"no answer from a triton-omni server at {self._address}: {error}"
            ) from None
