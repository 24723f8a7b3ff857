"""How the launcher steers the models that hold requests: sockets in the run folder, out of clients' reach."""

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
    """An empty one only asks for the status."""

    refuse_new: Failure | None = None
    fail_admitted: Failure | None = None
    dead_stage: str | None = None
    counts: tuple[Count, ...] = ()  # the launcher's own


class Status(Struct, frozen=True):
    busy: bool  # an admitted request has not had its answer yet
    lost_stages: tuple[str, ...]
    engine_failure: str | None = None  # in its self-check with a DiT stage of another server
    engine_has_passed: bool = False  # that check, with any of them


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
    """None means that the model does not answer."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(str(path))
            connection.sendall(msgspec.json.encode(instruction) + b"\n")
            return msgspec.json.decode(connection.makefile("rb").read(), type=Status)
    except (OSError, msgspec.DecodeError):
        return None
