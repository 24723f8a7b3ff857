"""Calls from `bagel_dit` to a DiT stage that runs in `bagel_ar`'s process, over a socket in the run folder.

Each call connects anew, so the two models may load in any order, and either may be loaded again.
"""

import os
import socket
import socketserver
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec

from triton_omni.api.errors import Reason, RequestError, StageFailed, blame
from triton_omni.jobs.messages import Failure
from triton_omni.rpc import wire
from triton_omni.rpc.control import Instruction, Status
from triton_omni.runtime.threads import spawn

_TIMEOUT_S = 15  # longer than the silence after which a coordinator gives a stage up

Call = wire.WorkerCall | wire.Inquiry | None  # None asks for the stage's health


class Stage(Protocol):
    """In this process, or behind a relay."""

    def answer(self, call: Call) -> bytes: ...

    def control(self, instruction: Instruction) -> Status: ...


class _Relayed(msgspec.Struct, frozen=True):
    call: Call = None
    instruction: Instruction | None = None  # in place of the call


class RelayServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 256  # a caller that finds the queue full fails at once

    def __init__(self, path: Path, stage: Stage) -> None:
        class Handler(socketserver.StreamRequestHandler):
            timeout = _TIMEOUT_S

            def handle(self) -> None:
                with suppress(OSError):  # the caller has died or given up
                    self.wfile.write(msgspec.msgpack.encode(_outcome(stage, self.rfile.read())))

        path.unlink(missing_ok=True)
        super().__init__(str(path), Handler)
        path.chmod(0o600)
        self._path, self._made = path, path.stat()
        spawn("relay", self.serve_forever, 0.1)

    def close(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.samestat(self._made, self._path.stat()):  # or a successor has taken it over
                self._path.unlink()
        self.shutdown()
        self.server_close()


def _outcome(stage: Stage, message: bytes) -> bytes | Failure:
    try:
        relayed = wire.decode(message, _Relayed)
        if relayed.instruction is not None:
            return msgspec.msgpack.encode(stage.control(relayed.instruction))
        return stage.answer(relayed.call)
    except RequestError as error:
        return Failure.of(error)
    except Exception as error:
        return Failure.of(blame("dit", error))


class RelayedStage:
    """It returns or raises what the stage at the other end does."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def answer(self, call: Call) -> bytes:
        return self._ask(_Relayed(call))

    def control(self, instruction: Instruction) -> Status:
        try:
            return msgspec.msgpack.decode(self._ask(_Relayed(instruction=instruction)), type=Status)
        except StageFailed:
            return Status(busy=False, lost_stages=("dit",))

    def _ask(self, relayed: _Relayed) -> bytes:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_TIMEOUT_S)
                connection.connect(str(self._path))
                connection.sendall(msgspec.msgpack.encode(relayed))
                connection.shutdown(socket.SHUT_WR)
                with connection.makefile("rb") as replies:
                    outcome: bytes | Failure = msgspec.msgpack.decode(replies.read(), type=bytes | Failure)
        except FileNotFoundError:
            raise StageFailed(
                "the ar model, whose process it shares, is not loaded", Reason.NOT_LOADED
            ) from None
        except (OSError, msgspec.DecodeError):
            raise StageFailed("the process that it shares with ar does not answer") from None
        if isinstance(outcome, Failure):
            raise outcome.error
        return outcome
