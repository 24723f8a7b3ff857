"""How the launcher steers the models that hold requests: sockets in the run folder, out of clients' reach."""

import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

_TIMEOUT_S = 2


class Instruction(Struct, frozen=True):
    """An empty one only asks for the status."""

    refuse_new: str | None = None  # with this error
    fail_admitted: str | None = None  # with this error
    dead_stage: str | None = None


class Status(Struct, frozen=True):
    busy: bool  # an admitted request has not had its answer yet
    lost_stages: tuple[str, ...]


class ControlServer(socketserver.UnixStreamServer):
    def __init__(self, path: Path, obey: Callable[[Instruction], Status]) -> None:
        class Handler(socketserver.StreamRequestHandler):
            timeout = _TIMEOUT_S

            def handle(self) -> None:
                instruction = msgspec.json.decode(self.rfile.readline(), type=Instruction)
                status = obey(instruction)
                with suppress(BrokenPipeError):  # the asker has given up on a busy model
                    self.wfile.write(msgspec.json.encode(status))

        path.unlink(missing_ok=True)
        super().__init__(str(path), Handler)
        path.chmod(0o600)
        threading.Thread(target=self.serve_forever, args=(0.1,), name="control", daemon=True).start()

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
