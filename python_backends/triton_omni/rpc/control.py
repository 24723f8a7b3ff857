"""The launcher's RPC to the models. Its sockets are in the run folder, where clients cannot reach them."""

import socket
import socketserver
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from triton_omni.jobs.messages import Failure
from triton_omni.runtime.metrics import Count
from triton_omni.runtime.threads import spawn

_TIMEOUT_S = 2


class Instruction(Struct, frozen=True):
    """What the launcher tells a model. An empty instruction only asks for the status."""

    refuse_new: Failure | None = None
    fail_admitted: Failure | None = None
    dead_stage: str | None = None
    counts: tuple[Count, ...] = ()  # the launcher's counters, for the model to publish


class Status(Struct, frozen=True):
    busy: bool  # an admitted request has not had its answer yet
    lost_stages: tuple[str, ...]
    engine_failure: str | None = None  # why the AR engine failed its self-check with another server's DiT
    engine_has_passed: bool = False  # the AR engine has passed that check with at least one replica


class ControlServer(socketserver.UnixStreamServer):
    def __init__(self, path: Path, handle: Callable[[Instruction], Status]) -> None:
        class Handler(socketserver.StreamRequestHandler):
            timeout = _TIMEOUT_S

            def handle(self) -> None:
                instruction = msgspec.json.decode(self.rfile.readline(), type=Instruction)
                status = handle(instruction)
                with suppress(BrokenPipeError):  # the asker has given up on a busy model
                    self.wfile.write(msgspec.json.encode(status))

        path.unlink(missing_ok=True)
        super().__init__(str(path), Handler)
        path.chmod(0o600)
        spawn("control", self.serve_forever, 0.1)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


def instruct(path: Path, instruction: Instruction) -> Status | None:
    """Return the model's status, or None if it does not answer."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(str(path))
            connection.sendall(msgspec.json.encode(instruction) + b"\n")
            return msgspec.json.decode(connection.makefile("rb").read(), type=Status)
    except (OSError, msgspec.DecodeError):
        return None
