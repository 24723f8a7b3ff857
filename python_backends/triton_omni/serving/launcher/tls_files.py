"""Checks the TLS files early. Triton reads its own after the models load, and reports only a port error."""

import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from triton_omni.api.errors import SetupError
from triton_omni.settings import Settings
from triton_omni.settings.triton_args import read_triton_args


def check_tls_files(settings: Settings, triton_args: Sequence[str]) -> None:
    if settings.ssl_certfile or settings.ssl_keyfile:
        if not settings.openai_port:
            raise SetupError(
                "ssl_certfile and ssl_keyfile are for --openai-port, which is not set; "
                "for Triton's gRPC port, pass -- --grpc-use-ssl=1"
            )
        key = settings.ssl_keyfile or settings.ssl_certfile
        _check_pair("--ssl-certfile", settings.ssl_certfile, "--ssl-keyfile", key)
    triton = read_triton_args(triton_args)
    if triton.grpc_use_ssl:
        _check_pair(
            "--grpc-server-cert", triton.grpc_server_cert, "--grpc-server-key", triton.grpc_server_key
        )
        if triton.grpc_use_ssl_mutual:
            _certificates("--grpc-root-cert", triton.grpc_root_cert)


def _check_pair(flag: str, path: str | None, key_flag: str, key_path: str | None) -> None:
    def refuse_to_prompt() -> NoReturn:
        raise SetupError(f"{key_flag}: the key in {key_path} is encrypted; `openssl pkey` writes it plain")

    certificates, key = _certificates(flag, path), _readable(key_flag, key_path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificates, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            cause = f"the key in {key} is not that of the first certificate in {certificates}"
        elif error.reason and "PEM" not in error.reason:
            cause = f"{key} cannot be used with {certificates}: {error.reason.lower().replace('_', ' ')}"
        else:
            cause = f"{key} holds no private key in PEM format"
        raise SetupError(f"{key_flag}: {cause}") from None


def _certificates(flag: str, path: str | None) -> Path:
    file = _readable(flag, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(file)
    except ssl.SSLError:
        raise SetupError(f"{flag}: {file} holds no certificate in PEM format") from None
    return file


def _readable(flag: str, path: str | None) -> Path:
    if not path:
        raise SetupError(f"TLS needs {flag}")
    try:
        Path(path).open().close()
    except OSError as error:
        raise SetupError(f"{flag}: cannot read {path}: {error.strerror}") from None
    return Path(path)
