"""The routes' one gRPC channel to their Triton, with the TLS that Triton's arguments ask for."""

import datetime
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from tritonclient.grpc.service_pb2 import ServerLiveRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from triton_omni.api.errors import SetupError
from triton_omni.client.over_grpc import CHANNEL_OPTIONS
from triton_omni.runtime.files import memory_file, path_of
from triton_omni.settings.triton_args import TritonArgs

_OPENING_S = 3  # Triton opens its ports one after the other, so the gRPC port may open a little late.
_ANSWER_S = 30


class TritonChannel:
    def __init__(self, address: str, args: TritonArgs) -> None:
        self._address, self._args, self.metadata = address, args, args.grpc_metadata
        self._client_pair: tuple[bytes, ...] = _new_client_pair() if args.grpc_use_ssl_mutual else ()
        self._roots = memory_file("roots") if self._client_pair else None
        self._chain = b""
        self._stub: Any = None
        self.outage: str | None = None  # While Triton restarts, this tells the requests that fail why.

    def triton_args(self) -> list[str]:
        """Return extra flags for Triton's next start. Under mutual TLS, it must trust our certificate too."""
        if self._roots is None:
            return []
        roots = path_of(self._roots)
        roots.write_bytes(_read(self._args.grpc_root_cert) + b"\n" + self._client_pair[1])
        return [f"--grpc-root-cert={roots}"]

    def connect(self) -> None:
        """Check that a new Triton answers, and keep its certificate, as the file may be renewed later."""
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
        """The channel opens on first use, which must be on the event loop."""
        self._stub = stub = self._stub or GRPCInferenceServiceStub(self._open(grpc.aio))
        return stub

    def reset(self) -> None:
        """Drop the channel after a failure, or it would keep backing off from a Triton that has come back."""
        self._stub = None

    def close(self) -> None:
        if self._roots is not None:
            self._roots.close()

    def _open(self, api: Any) -> Any:
        if not self._chain:
            return api.insecure_channel(self._address, CHANNEL_OPTIONS)
        # The channel trusts only Triton's own certificate.
        credentials = grpc.ssl_channel_credentials(self._chain, *self._client_pair)
        name = "grpc.ssl_target_name_override", _host_name(self._chain)
        return api.secure_channel(self._address, credentials, [*CHANNEL_OPTIONS, name])


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def _host_name(chain: bytes) -> str:
    """Return a name that the certificate is valid for, as it seldom names the loopback address."""
    certificate, names = x509.load_pem_x509_certificates(chain)[0], []
    with suppress(x509.ExtensionNotFound):
        others = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        names += [*others.get_values_for_type(x509.DNSName), *others.get_values_for_type(x509.IPAddress)]
    names += [
        str(name.value) for name in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    ]
    return str(names[0]).replace("*", "any") if names else "localhost"


def _new_client_pair() -> tuple[bytes, bytes]:
    """Return a new key and its self-signed certificate, in PEM. It needs no expiry, as it is never stored.

    Triton's own certificate will not do: it may be for servers only, or come from another authority than
    its clients', and adding it to the roots would admit everyone who shares its key.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "triton-omni's OpenAI routes")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2000, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret, certificate.public_bytes(pem)
