"""Those of tritonserver's own arguments that our parts must follow."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from triton_omni.api.errors import SetupError


@dataclass
class TritonArgs:
    trace_config: list[str] = field(default_factory=list)
    grpc_use_ssl: bool = False
    grpc_use_ssl_mutual: bool = False
    grpc_server_cert: str = ""
    grpc_server_key: str = ""
    grpc_root_cert: str = ""
    model_control_mode: str = ""
    load_model: list[str] = field(default_factory=list)
    grpc_restricted_protocol: list[str] = field(default_factory=list, repr=False)

    @property
    def grpc_metadata(self) -> tuple[tuple[str, str], ...]:
        """What Triton asks of those who call `inference` and `health`, from each `PROTOCOLS:KEY=VALUE`."""
        metadata = []
        for restriction in self.grpc_restricted_protocol:
            protocols, _, secret = restriction.partition(":")
            key, _, value = secret.partition("=")
            if {"inference", "health"} & set(protocols.split(",")):
                metadata.append((f"triton-grpc-protocol-{key}", value))
        return tuple(metadata)

    @property
    def opentelemetry(self) -> list[tuple[str, str]] | None:
        """The exporter's options in order, or None in Triton's other trace mode."""
        mode, options = "triton", []
        for config in self.trace_config:
            name, _, value = config.partition("=")
            group, _, setting = name.rpartition(",")
            if name == "mode":
                mode = value.lower()
            elif group.lower() == "opentelemetry":
                options.append((setting, value))
        return options if mode == "opentelemetry" else None


def read_triton_args(arguments: Sequence[str]) -> TritonArgs:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--trace-config", action="append")
    parser.add_argument("--model-control-mode")
    parser.add_argument("--load-model", action="append")
    parser.add_argument("--grpc-restricted-protocol", action="append")
    parser.add_argument("--grpc-use-ssl", type=_is_on)
    parser.add_argument("--grpc-use-ssl-mutual", type=_is_on, action=_Mutual)
    for name in ("server-cert", "server-key", "root-cert"):
        parser.add_argument(f"--grpc-{name}")
    try:
        return parser.parse_known_args(arguments, TritonArgs())[0]
    except argparse.ArgumentError as error:
        raise SetupError(f"tritonserver's {error}") from None


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "true", "on")


class _Mutual(argparse.Action):
    """Triton turns TLS on when it meets this flag, whatever its value."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        args.grpc_use_ssl, args.grpc_use_ssl_mutual = True, value
