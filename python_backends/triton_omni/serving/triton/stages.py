"""`bagel_ar` and `bagel_dit`.

To share weights, `bagel_ar` holds both stages. `bagel_dit` then loads nothing, not even torch, and redirects
every caller to `bagel_ar`.
"""

import hmac
from typing import TYPE_CHECKING, Any

from triton_omni.api.errors import InvalidArgument, Reason, StageFailed
from triton_omni.api.request import HEALTH
from triton_omni.jobs.messages import Worker
from triton_omni.kv.opening import open_store
from triton_omni.rpc import wire
from triton_omni.rpc.cluster.handshake import identity, mismatch
from triton_omni.rpc.control import ControlServer, Instruction, Status
from triton_omni.runtime.metrics import record_counts
from triton_omni.serving.common.loaded_models import servers_args
from triton_omni.serving.triton.backend import tensors
from triton_omni.serving.triton.backend.worker import WorkerModel, reply_later
from triton_omni.settings.addresses import refuse_open_ports
from triton_omni.settings.placement import cluster_secret, shares_a_process

if TYPE_CHECKING:
    from triton_omni.serving.triton.stage_service import StageService


class _StageModel(WorkerModel):
    def start(self) -> None:
        self._serves_fronts = not self.settings.runs("coordinator")
        if self._serves_fronts and not cluster_secret(self.settings):
            refuse_open_ports(servers_args())  # a plain tritonserver has no launcher to do it
        self._stages: dict[str, StageService] = {}
        if not shares_a_process(self.settings):
            self._load(self.name)
        elif self.name == "ar":
            self._load("ar", "dit")
        else:
            self.accept_calls()
        socket = self.folder.control_socket(self.replica.label if self.replica else self.name)
        self.cleanup.callback(ControlServer(socket, self._control).close)

    def _load(self, *names: str) -> None:
        from triton_omni.pipeline.self_check.check import SelfCheck
        from triton_omni.pipeline.stage_factory import StageFactory
        from triton_omni.serving.triton.stage_service import StageService

        store = open_store(self.settings, self.folder.path, self.metrics)
        self.cleanup.callback(store.close)
        self.accept_calls()
        factory = StageFactory(self.checkpoint, store, self.settings, self.metrics)
        replica, folder = self.replica.index if self.replica else 0, (self.replica or self.folder).path
        for name in names:
            check = SelfCheck(factory, self.folder.path)
            worker: Worker[Any] = factory.ar() if name == "ar" else factory.dit(replica, folder)
            self._stages[name] = StageService(name, worker, factory, check, self.metrics)
            self.cleanup.callback(self._stages[name].close)
            if name == "ar":
                check.check_ar(worker)
            else:
                check.check_dit()
        for name in names:
            self.loaded.set_identity(name, identity(name, self.checkpoint, self.settings))

    def _control(self, instruction: Instruction) -> Status:
        record_counts(self.metrics, instruction.counts)
        if instruction.refuse_new:
            for stage in self._stages.values():
                stage.refuse_new(instruction.refuse_new)
            self.draining.set()
        return Status(busy=any(stage.busy for stage in self._stages.values()), lost_stages=())

    def respond(self, request: Any) -> Any:
        message = tensors.read_message(request)
        stage = self._stages.get("dit" if message.startswith(wire.FOR_DIT) else self.name)
        answer, message = stage.answer if stage else self._redirect, message.removeprefix(wire.FOR_DIT)
        if message == HEALTH:
            if not self._serves_fronts:
                return tensors.reply(answer(None))
            reply_later(request, self.threads, lambda: answer(None))
            return None
        call = wire.decode(message, wire.WorkerCall | wire.Inquiry)
        if isinstance(call, wire.WorkerCall):
            return self.handle(request, call, answer)
        self.authorise(call)
        fail = tensors.failure if isinstance(call, wire.Hello) else tensors.failure_reply  # for any version
        reply_later(request, self.threads, lambda: answer(call), fail)
        return None

    def _redirect(self, call: wire.WorkerCall | wire.Inquiry | None) -> bytes:
        """Answer a call for a DiT stage that this model does not hold."""
        if self.name == "ar":
            raise StageFailed("the ar and dit models differ in share_weights", Reason.NOT_LOADED)
        protocol = {"protocol": str(wire.PROTOCOL)}
        if isinstance(call, wire.Hello) and (reason := mismatch(protocol, call.identity)):
            raise StageFailed(reason)  # a front of another version may not understand a redirect
        return wire.REDIRECT

    def authorise(self, call: wire.Call) -> None:
        if self._serves_fronts:
            if not hmac.compare_digest(call.secret.encode(), cluster_secret(self.settings).encode()):
                raise InvalidArgument("cluster_key is not the same on both hosts")
        elif isinstance(call, wire.Hello) and not (self.replica or self.knows_the_secret(call)):
            raise InvalidArgument(f"it has a coordinator of its own; start it with --stages {self.name}")
        else:
            super().authorise(call)


class Ar(_StageModel):
    name = "ar"


class Dit(_StageModel):
    name = "dit"
