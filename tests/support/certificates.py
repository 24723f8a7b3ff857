"""A certificate authority that lasts as long as a test."""

import ssl

import trustme

GRPC_RESTRICTION = "--grpc-restricted-protocol=health,inference:token=open=sesame"
GRPC_TOKEN = {"Triton-Grpc-Protocol-Token": "open=sesame"}


class Authority:
    def __init__(self, folder):
        self._root, self._folder = trustme.CA(), folder
        self.file = folder / "ca.pem"
        self._root.cert_pem.write_to_path(self.file)

    def issue(self, name, *hosts, **options):
        """Write a chain through an intermediate, and its key. Return both paths."""
        issued = self._root.create_child_ca().issue_cert(*hosts, **options)
        chain, key = self._folder / f"{name}.pem", self._folder / f"{name}.key"
        chain.write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
        issued.private_key_pem.write_to_path(key)
        return chain, key

    def client_context(self):
        return ssl.create_default_context(cafile=self.file)


def grpc_flags(chain, key):
    return ["--grpc-use-ssl=1", f"--grpc-server-cert={chain}", "--grpc-server-key", key]
