"""`bagel_ar` and `bagel_dit`, the two models that import torch."""

import hmac
import logging
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from triton_omni.assembly import Assembly
from triton_omni.errors import InvalidArgument, RequestError, SetupError, StageFailed, blame, parse_error
from triton_omni.kv.opening import open_store
from triton_omni.kv.ticket import Blob
from triton_omni.serving import wire
from triton_omni.serving.cluster.identity import identity, mismatch
from triton_omni.serving.control import ControlServer, Instruction, Status
from triton_omni.serving.placement import cluster_secret
from triton_omni.serving.triton import tensors
from triton_omni.serving.triton.metrics import Tally
from triton_omni.serving.triton.worker import WorkerModel, reply_later

_log = logging.getLogger(__name__)


class _Stage(WorkerModel):
    name: ClassVar[str]

    def start(self) -> None:
        self._store = open_store(self.settings, self.folder.path, self.metrics, owner=False)
        self.cleanup.callback(self._store.close)
        self._assembly = Assembly(self.checkpoint, self._store, self.settings, self.metrics)
        self._serves_fronts = not self.settings.runs("coordinator")
        self._last_mismatch: str | None = None
        self.load(self._assembly)
        if self._serves_fronts or self.replica:
            socket = self.folder.control_socket(self.replica.label if self.replica else self.name)
            self.cleanup.callback(ControlServer(socket, self._follow).close)

    def load(self, assembly: Assembly) -> None:
        raise NotImplementedError

    def respond(self, request: Any, message: bytes) -> Any:
        if message == wire.HEALTH:
            if not self._serves_fronts:
                return tensors.reply(b"ok")
            reply_later(request, self.threads, self._check_health)
            return None
        call = wire.decode(message, wire.Command | wire.Inquiry)
        if isinstance(call, wire.Command):
            return self.obey(request, call)
        self.authorise(call)
        reply_later(request, self.threads, lambda: self._answer(call))
        return None

    def authorise(self, call: wire.Command | wire.Inquiry) -> None:
        if self._serves_fronts:
            if not hmac.compare_digest(call.secret.encode(), cluster_secret(self.settings).encode()):
                raise InvalidArgument("cluster_key is not the same on both hosts")
        elif isinstance(call, wire.Hello) and not self.replica:
            raise InvalidArgument(f"it has a coordinator of its own; start it with --stages {self.name}")
        else:
            super().authorise(call)

    def poll(self, call: wire.Poll) -> wire.Events:
        events = super().poll(call)
        return replace(events, counts=self.metrics.take()) if isinstance(self.metrics, Tally) else events

    def _answer(self, call: wire.Inquiry) -> bytes:
        try:
            match call:
                case wire.Hello():
                    return self._greet(call).encode()
                case wire.Read():
                    self._store.get(call.blob)
                    return b"ok"
                case wire.ShowFindings():
                    return wire.encode(wire.Findings(*self._assembly.findings()))
                case wire.Compare():
                    subject, theirs = call.findings.subject, call.findings.tensors
                    return msgspec.msgpack.encode(self._assembly.compare(subject, theirs, call.ar_engine))
        except RequestError:
            raise
        except SetupError as error:
            raise StageFailed(str(error)) from None
        except Exception as error:
            raise blame(self.name, error) from None

    def _greet(self, hello: wire.Hello) -> str:
        if reason := mismatch(identity(self.name, self.checkpoint, self.settings), hello.identity):
            if reason != self._last_mismatch:  # a front keeps asking
                _log.error("the %s stage refused a front: %s", self.name, reason)
            self._last_mismatch = reason
            raise StageFailed(reason)
        return self.endpoint.begin_session(hello.caller)

    def _check_health(self) -> bytes:
        if self.endpoint.refusal:
            raise parse_error(self.endpoint.refusal)
        try:
            self._store.get(Blob("nothing", 0, ""))
        except StageFailed as error:
            if not error.detail.startswith("missing KV"):  # only a store that answers can say that
                raise
        return b"ok"

    def _follow(self, instruction: Instruction) -> Status:
        if instruction.refuse_new:
            self.endpoint.refuse_new(instruction.refuse_new)
        return Status(busy=self.endpoint.busy, lost_stages=())


class Ar(_Stage):
    name = "ar"

    def load(self, assembly: Assembly) -> None:
        self.serve(engine := assembly.ar())
        assembly.check_ar(engine, self.folder.path)


class Dit(_Stage):
    name = "dit"

    def load(self, assembly: Assembly) -> None:
        self.serve(assembly.dit(self.replica.index if self.replica else 0))
        assembly.check_dit(self.folder.path)
