"""Answers the calls to a loaded stage. No other module of this package imports torch."""

import logging
from typing import Any

import msgspec

from triton_omni.api.errors import Reason, RequestError, SetupError, StageFailed, blame
from triton_omni.jobs.messages import Worker
from triton_omni.jobs.ticket import Blob
from triton_omni.pipeline.self_check.check import SelfCheck
from triton_omni.pipeline.stage_factory import StageFactory
from triton_omni.rpc import wire
from triton_omni.rpc.cluster.handshake import identity, mismatch
from triton_omni.rpc.server import WorkerServer
from triton_omni.runtime.metrics import Metrics

_log = logging.getLogger(__name__)


class StageService(WorkerServer):
    def __init__(
        self, name: str, worker: Worker[Any], factory: StageFactory, self_check: SelfCheck, metrics: Metrics
    ) -> None:
        super().__init__(worker, metrics)
        self._name, self._factory, self._self_check = name, factory, self_check
        self._identity = identity(name, factory.checkpoint, factory.settings)
        self._last_mismatch: str | None = None

    def answer(self, call: wire.WorkerCall | wire.Inquiry | None) -> bytes:
        """Answer a call, or a health check if `call` is None."""
        if call is None:
            return self._check_health()
        if isinstance(call, wire.Submit) and call.identity:
            self._refuse_another(call.identity)
        return self.carry_out(call) if isinstance(call, wire.WorkerCall) else self._inquire(call)

    def _inquire(self, call: wire.Inquiry) -> bytes:
        try:
            match call:
                case wire.Hello():
                    self._refuse_another(call.identity)
                    return self.begin_session(call.caller).encode()
                case wire.Read():
                    self._check_ranks()
                    self._factory.spans.blobs.get(call.blob)
                    return msgspec.msgpack.encode(None)
                case wire.ShowFindings():
                    return wire.encode(wire.Findings(self._self_check.subject, self._self_check.findings))
                case wire.Compare():
                    subject, theirs = call.findings.subject, call.findings.tensors
                    return msgspec.msgpack.encode(self._self_check.compare(subject, theirs, call.ar_engine))
        except RequestError:
            raise
        except SetupError as error:
            raise StageFailed(str(error), Reason.SELF_CHECK) from None
        except Exception as error:
            raise blame(self._name, error) from None

    def _refuse_another(self, callers: dict[str, str]) -> None:
        """Refuse a caller with another identity, which would report a wrong fingerprint for the answer."""
        if reason := mismatch(self._identity, callers):
            if reason != self._last_mismatch:  # a front keeps asking
                _log.error("the %s stage refused a front: %s", self._name, reason)
            self._last_mismatch = reason
            raise StageFailed(reason)

    def _check_ranks(self) -> None:
        if self._name == "dit" and self._factory.ranks:
            self._factory.ranks.check()

    def _check_health(self) -> bytes:
        self._check_ranks()
        if self._factory.settings.runs("coordinator"):
            return b"ok"  # the coordinator checks the drain and the store itself
        if self.refusal:
            raise self.refusal.error
        try:
            self._factory.spans.blobs.get(Blob("nothing", 0, ""))
        except StageFailed as error:
            if error.reason is not Reason.KV_LOST:  # only a store that answers can say that
                raise
        return b"ok"
