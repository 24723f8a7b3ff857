"""What the routes need to call their own Triton over TLS, with nothing more asked of the operator."""

import datetime
from contextlib import suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def host_name(chain: bytes) -> str:
    """One that the certificate is valid for, which the loopback address seldom is."""
    certificate, names = x509.load_pem_x509_certificates(chain)[0], []
    with suppress(x509.ExtensionNotFound):
        others = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        names += [*others.get_values_for_type(x509.DNSName), *others.get_values_for_type(x509.IPAddress)]
    names += [
        str(name.value) for name in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    ]
    return str(names[0]).replace("*", "any") if names else "localhost"


def new_client_pair() -> tuple[bytes, bytes]:
    """A key and its self-signed certificate, in PEM. The key ends with this process, so it never expires."""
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
