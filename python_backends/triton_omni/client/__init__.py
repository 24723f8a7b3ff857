"""Calls a server over whichever of Triton's two protocols its port speaks."""

import json
import math
import os
import random
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from triton_omni.api.adapters import check_upload_size, checked_adapter_name
from triton_omni.api.errors import InvalidArgument, Overloaded, SetupError, StageFailed, quote
from triton_omni.api.interface import Bagel, OnUpdate
from triton_omni.api.names import DEFAULT_NAME, checked_name
from triton_omni.api.request import parse_request
from triton_omni.api.result import Result
from triton_omni.client.endpoint import NotLoaded, read_endpoint
from triton_omni.client.over_http import HttpTransport
from triton_omni.client.responses import Outputs, ResponseReader

if TYPE_CHECKING:
    from triton_omni.client.over_grpc import GrpcTransport

_Value = TypeVar("_Value")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
_HEALTH_S, _UPLOAD_S = 10, 600
_LARGEST_MESSAGE = 2 * 10**9  # protobuf ends at 2 GiB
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
        """For up to `retry_s` seconds, a call waits and tries again when the server is `Overloaded`.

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
        may_repeat = True

        def attempt() -> list[Result]:
            nonlocal may_repeat
            reader, results = ResponseReader(), dict[int, Result]()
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

        return self._retrying(attempt, lambda: may_repeat)

    def check_health(self, timeout_s: float = _HEALTH_S) -> None:
        """Raise `RequestError` or `ConnectionError` unless the coordinator and every stage answer."""
        with self._transport() as transport:
            transport.check_health(f"{self._name}_coordinator", timeout_s)

    def _load_adapter(self, name: str, file: bytes, config: bytes) -> str:
        check_upload_size(len(file), self._manage("list")["max_adapter_bytes"])  # before anything is sent
        if len(file) + len(config) > _LARGEST_MESSAGE:
            raise InvalidArgument(
                f"the adapter has {len(file)} bytes: Triton takes at most {_LARGEST_MESSAGE}"
            )
        inputs = {"name": name.encode(), "file": file} | ({"config": config} if config else {})
        return str(self._retrying(lambda: self._manage("load", **inputs))["adapters"][name])

    def unload_adapter(self, name: str) -> None:
        self._manage("unload", name=checked_adapter_name(name).encode())

    def list_adapters(self) -> dict[str, str]:
        return dict(self._manage("list")["adapters"])

    def _manage(self, action: str, **inputs: bytes) -> Any:
        with self._transport() as transport:
            try:
                reply = transport.infer(
                    f"{self._name}_adapters", {"action": action.encode(), **inputs}, _UPLOAD_S
                )
            except NotLoaded:
                transport.check_health(f"{self._name}_coordinator", _HEALTH_S)  # it may be a wrong name
                causes = "max_adapter_bytes is not set, or the model was unloaded or never rendered"
                raise InvalidArgument(f"the server has no {self._name}_adapters: {causes}") from None
        return json.loads(reply)

    def _retrying(
        self, attempt: Callable[[], _Value], may_repeat: Callable[[], bool] = lambda: True
    ) -> _Value:
        give_up_at, pause_s = time.monotonic() + self._retry_s, _FIRST_PAUSE_S
        while True:
            try:
                return attempt()
            except Overloaded:
                left_s = give_up_at - time.monotonic()
                if not may_repeat() or left_s <= 0:
                    raise
            time.sleep(min(_jitter.uniform(pause_s / 2, pause_s), left_s))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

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
