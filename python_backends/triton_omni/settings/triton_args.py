"""Parses those of tritonserver's own arguments that affect our code."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from triton_omni.api.errors import SetupError

_EVERY_ADDRESS = "0.0.0.0"


@dataclass
class TritonArgs:
    allow_http: bool = True
    allow_grpc: bool = True
    allow_metrics: bool = True
    allow_sagemaker: bool = False
    allow_vertex_ai: bool = False
    http_address: str = _EVERY_ADDRESS
    grpc_address: str = _EVERY_ADDRESS
    metrics_address: str = ""
    grpc_port: str = "8001"
    trace_config: list[str] = field(default_factory=list)
    grpc_use_ssl: bool = False
    grpc_use_ssl_mutual: bool = False
    grpc_server_cert: str = ""
    grpc_server_key: str = ""
    grpc_root_cert: str = ""
    model_repository: list[str] = field(default_factory=list)
    model_control_mode: str = ""
    load_model: list[str] = field(default_factory=list)
    grpc_restricted_protocol: list[str] = field(default_factory=list, repr=False)

    @property
    def listeners(self) -> dict[str, str]:
        """The address of each port that Triton opens."""
        ports = [
            ("gRPC", self.allow_grpc, self.grpc_address),
            ("HTTP", self.allow_http, self.http_address),
            ("metrics", self.allow_metrics, self.metrics_address or self.http_address),
            ("SageMaker", self.allow_sagemaker, _EVERY_ADDRESS),
            ("Vertex AI", self.allow_vertex_ai, _EVERY_ADDRESS),
        ]
        return {name: address for name, is_open, address in ports if is_open}

    @property
    def grpc_metadata(self) -> tuple[tuple[str, str], ...]:
        """The headers that `inference` and `health` calls must carry, from each `PROTOCOLS:KEY=VALUE`."""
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
    parser = _Parser(add_help=False)  # like Triton's getopt_long, it accepts abbreviated flags
    parser.add_argument("--model-repository", "--model-store", action="append")
    parser.add_argument("--grpc-use-ssl-mutual", type=_is_on, action=_Mutual)
    for name, default in vars(TritonArgs()).items():
        if name not in ("model_repository", "grpc_use_ssl_mutual"):
            action = "append" if isinstance(default, list) else "store"
            kind = _is_on if isinstance(default, bool) else str
            parser.add_argument(f"--{name.replace('_', '-')}", action=action, type=kind)
    return parser.parse_known_args(arguments, TritonArgs())[0]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"tritonserver's {message}")


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "true", "on")


class _Mutual(argparse.Action):
    """Triton turns TLS on when it meets this flag, whatever its value."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        args.grpc_use_ssl, args.grpc_use_ssl_mutual = True, value
