"""The routes' one gRPC channel to their Triton, with the TLS that Triton's arguments ask for."""

import time
from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc.service_pb2 import ServerLiveRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from triton_omni.api.errors import SetupError
from triton_omni.client.over_grpc import CHANNEL_OPTIONS
from triton_omni.runtime.files import memory_file, path_of
from triton_omni.serving.openai.backend.certificates import host_name, new_client_pair
from triton_omni.settings.triton_args import TritonArgs

_OPENING_S = 3  # Triton opens its ports one after the other
_ANSWER_S = 30


class TritonChannel:
    def __init__(self, address: str, args: TritonArgs) -> None:
        self._address, self._args, self.metadata = address, args, args.grpc_metadata
        self._client_pair: tuple[bytes, ...] = new_client_pair() if args.grpc_use_ssl_mutual else ()
        self._roots = memory_file("roots") if self._client_pair else None
        self._chain = b""
        self._stub: Any = None
        self.outage: str | None = None  # why Triton is being restarted, for the requests that this fails

    def triton_args(self) -> list[str]:
        """For a Triton that is about to start: under mutual TLS, it must trust our certificate too."""
        if self._roots is None:
            return []
        roots = path_of(self._roots)
        roots.write_bytes(_read(self._args.grpc_root_cert) + b"\n" + self._client_pair[1])
        return [f"--grpc-root-cert={roots}"]

    def connect(self) -> None:
        """Raise unless a Triton that has just started answers. Its certificate's file may change later."""
        self._chain = _read(self._args.grpc_server_cert) if self._args.grpc_use_ssl else b""
        self.reset()
        deadline = time.monotonic() + _OPENING_S
        while True:
            try:
                with self._open(grpc) as channel:
                    stub = GRPCInferenceServiceStub(channel)
                    stub.ServerLive(ServerLiveRequest(), timeout=_ANSWER_S, metadata=self.metadata)
                return
            except grpc.RpcError as error:
                if time.monotonic() >= deadline:
                    raise SetupError(
                        f"the OpenAI routes cannot call Triton's gRPC port, {self._address}; "
                        f"check the arguments after `--`: {error.details()}"
                    ) from None
            time.sleep(0.5)

    @property
    def stub(self) -> Any:
        """Use it on the event loop."""
        self._stub = stub = self._stub or GRPCInferenceServiceStub(self._open(grpc.aio))
        return stub

    def reset(self) -> None:
        """After a failure, or the channel would back off from a Triton that has come back."""
        self._stub = None

    def close(self) -> None:
        if self._roots is not None:
            self._roots.close()

    def _open(self, api: Any) -> Any:
        if not self._chain:
            return api.insecure_channel(self._address, CHANNEL_OPTIONS)
        credentials = grpc.ssl_channel_credentials(self._chain, *self._client_pair)  # it trusts that alone
        name = "grpc.ssl_target_name_override", host_name(self._chain)
        return api.secure_channel(self._address, credentials, [*CHANNEL_OPTIONS, name])


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
