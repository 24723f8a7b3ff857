"""`bagel_ar` and `bagel_dit`.

To share weights, `bagel_ar`'s process runs both stages. `bagel_dit` then loads nothing, not even torch, and
relays its calls there, so no caller can tell the difference.
"""

import hmac
from pathlib import Path
from typing import Any

from triton_omni.api.errors import InvalidArgument
from triton_omni.api.request import HEALTH
from triton_omni.jobs.messages import Worker
from triton_omni.kv.opening import open_store
from triton_omni.rpc import wire
from triton_omni.rpc.cluster.handshake import identity
from triton_omni.rpc.control import ControlServer, Instruction, Status
from triton_omni.serving.common.loaded_models import servers_args
from triton_omni.serving.triton.backend import tensors
from triton_omni.serving.triton.backend.worker import WorkerModel, reply_later
from triton_omni.serving.triton.relay import RelayedStage, RelayServer, Stage
from triton_omni.settings.addresses import refuse_open_ports
from triton_omni.settings.placement import cluster_secret, shares_a_process


class _Stage(WorkerModel):
    def start(self) -> None:
        self._serves_fronts = not self.settings.runs("coordinator")
        if self._serves_fronts and not cluster_secret(self.settings):
            refuse_open_ports(servers_args())  # a plain tritonserver has no launcher to do it
        self._stage = self.load()
        socket = self.folder.control_socket(self.replica.label if self.replica else self.name)
        self.cleanup.callback(ControlServer(socket, self._control).close)

    def _control(self, instruction: Instruction) -> Status:
        status = self._stage.control(instruction)
        if instruction.refuse_new:
            self.draining.set()
        return status

    def load(self) -> Stage:
        raise NotImplementedError

    @property
    def relay_socket(self) -> Path:
        return self.folder.path / "relay-dit"

    def start_stages(self, *names: str) -> list[Stage]:
        from triton_omni.pipeline.self_check.check import SelfCheck
        from triton_omni.pipeline.stage_factory import StageFactory
        from triton_omni.serving.triton.stage_service import StageService

        store = open_store(self.settings, self.folder.path, self.metrics)
        self.cleanup.callback(store.close)
        self.accept_calls()
        factory, stages = StageFactory(self.checkpoint, store, self.settings, self.metrics), list[Stage]()
        replica, folder = self.replica.index if self.replica else 0, (self.replica or self.folder).path
        for name in names:
            check = SelfCheck(factory, self.folder.path)
            worker: Worker[Any] = factory.ar() if name == "ar" else factory.dit(replica, folder)
            stages.append(service := StageService(name, worker, factory, check, self.metrics))
            self.cleanup.callback(service.close)
            if name == "ar":
                check.check_ar(worker)
            else:
                check.check_dit()
        for name in names:
            self.loaded.set_identity(name, identity(name, self.checkpoint, self.settings))
        return stages

    def respond(self, request: Any) -> Any:
        if (message := tensors.read_message(request)) == HEALTH:
            if not self._serves_fronts:
                return tensors.reply(self._stage.answer(None))
            reply_later(request, self.threads, lambda: self._stage.answer(None))
            return None
        call = wire.decode(message, wire.WorkerCall | wire.Inquiry)
        if isinstance(call, wire.WorkerCall):
            return self.handle(request, call, self._stage.answer)
        self.authorise(call)
        fail = tensors.failure if isinstance(call, wire.Hello) else tensors.failure_reply  # for any version
        reply_later(request, self.threads, lambda: self._stage.answer(call), fail)
        return None

    def authorise(self, call: wire.WorkerCall | wire.Inquiry) -> None:
        if self._serves_fronts:
            if not hmac.compare_digest(call.secret.encode(), cluster_secret(self.settings).encode()):
                raise InvalidArgument("cluster_key is not the same on both hosts")
        elif isinstance(call, wire.Hello) and not (self.replica or self.knows_the_secret(call)):
            raise InvalidArgument(f"it has a coordinator of its own; start it with --stages {self.name}")
        else:
            super().authorise(call)


class Ar(_Stage):
    name = "ar"

    def load(self) -> Stage:
        if not shares_a_process(self.settings):
            return self.start_stages("ar")[0]
        ar, dit = self.start_stages("ar", "dit")
        self.cleanup.callback(RelayServer(self.relay_socket, dit).close)
        return ar


class Dit(_Stage):
    name = "dit"

    def load(self) -> Stage:
        if not shares_a_process(self.settings):
            return self.start_stages("dit")[0]
        self.accept_calls()
        return RelayedStage(self.relay_socket)  # it waits for nothing: Triton may load one model at a time
