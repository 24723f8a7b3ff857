"""Where a server is, whose certificate to trust, and what to send with each call. Errors show no secret."""

import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from triton_omni.api.errors import SetupError, quote

_SCHEMES = {"": "", "http": "http", "https": "http", "grpc": "grpc", "grpcs": "grpc"}
_FORMS = "HOST:PORT, https://HOST[:PORT][/PATH] or grpcs://HOST[:PORT]"
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")
_CA_BYTES = 16 << 20
_HEADER_NAME = re.compile(r"[\w.-]+", re.ASCII)  # what both protocols allow
_OWN_HEADER = re.compile(r"connection|content-(length|type)|te|transfer-encoding|grpc-.*|.*-bin")
_HTTPS, _GRPCS, _GRPC = ("http", True), ("grpc", True), ("grpc", False)
_ADVICE = (
    ("local issuer|self.signed", (_HTTPS, _GRPCS), "give the CA file of the certificate's issuer"),
    (
        r"WRONG_VERSION|UNEXPECTED_EOF|\(EOF\)|Handshake read failed",
        (_HTTPS, _GRPCS),
        "that port may have no TLS",
    ),
    ("closed connection without response", (_HTTPS,), "if that is the gRPC port, use grpcs://"),
    (r"no connection \(.*(Socket closed|reset by peer)", (_GRPC,), "if that port has TLS, use grpcs://"),
)


class NotLoaded(ConnectionError):
    """The server does not have the model that was called."""


@dataclass(frozen=True)
class Endpoint:
    address: str
    protocol: str = ""  # "http" or "grpc", if the URL says
    path: str = ""
    has_tls: bool = False
    authorities: str | None = field(default=None, repr=False)  # in PEM
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # by lower-case name


def read_endpoint(
    url: str, ca_file: str | os.PathLike[str] | None, headers: Mapping[str, str] | None
) -> Endpoint:
    if "@" in url or "?" in url:
        raise SetupError("url must have no user, password or query; send a key as a header")
    try:
        parts = urlsplit(url.strip() if "://" in url else f"//{url.strip()}")
        protocol, has_tls, path = _SCHEMES[parts.scheme], parts.scheme.endswith("s"), parts.path.rstrip("/")
        address = f"{parts.netloc.removesuffix(':')}:443" if has_tls and parts.port is None else parts.netloc
        if not (parts.hostname and parts.hostname.encode("idna") and urlsplit(f"//{address}").port):
            raise ValueError
        if (path and protocol != "http") or not re.fullmatch("[!-~]*", path):
            raise ValueError
    except (KeyError, ValueError):
        raise SetupError(f"url is {quote(url)}: must be {_FORMS}") from None
    if ca_file is not None and not has_tls:
        raise SetupError("a CA file is for TLS, so the url must begin with https:// or grpcs://")
    authorities = None if ca_file is None else _read_authorities(Path(ca_file).expanduser())
    return Endpoint(address, protocol, path, has_tls, authorities, _checked_headers(headers or {}))


def with_advice(cause: str, endpoint: Endpoint, protocol: str) -> str:
    """Add what to change to an error about the scheme or the authority, as the libraries do not."""
    for pattern, where, advice in _ADVICE:
        if (protocol, endpoint.has_tls) in where and re.search(pattern, cause):
            return f"{cause}; {advice}"
    return cause


def _read_authorities(path: Path) -> str:
    try:
        with path.open("rb") as file:  # once, as it may be a pipe
            content = file.read(_CA_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read the CA file {path}: {error.strerror}") from None
    if len(content) > _CA_BYTES:
        raise SetupError(f"the CA file {path} has more than {_CA_BYTES >> 20} MiB")
    blocks = _CERTIFICATE.findall(content)  # bundles have comments in any encoding
    if not blocks:
        advice = "`openssl x509 -inform der` converts a binary one"
        raise SetupError(f"the CA file {path} holds no certificate in PEM format; {advice}")
    pem = "\n".join(line.strip().decode() for block in blocks for line in block.splitlines() if line.strip())
    try:
        if len(blocks) != content.count(b"BEGIN CERTIFICATE-"):
            raise ssl.SSLError
        ssl.create_default_context(cadata=pem)
    except ssl.SSLError:
        raise SetupError(f"the CA file {path} holds a damaged certificate") from None
    return pem + "\n"


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise SetupError("headers must be a mapping of names to values")
    checked = {}
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise SetupError("a header's name must have only letters, digits and `_.-`")
        if _OWN_HEADER.fullmatch(name.lower()):
            raise SetupError(f"the header {name} belongs to the protocol, and cannot be set")
        if not (isinstance(value, str) and re.fullmatch("[ -~]*", value.strip())):
            raise SetupError(f"the value of the header {name} must be one line of printable ASCII")
        checked[name.lower()] = value.strip()
    return checked
