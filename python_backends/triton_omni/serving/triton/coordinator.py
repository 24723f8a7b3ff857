"""`bagel_coordinator`. Both public models go through it, so there is one admission and one store budget."""

import logging
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from triton_omni import demo
from triton_omni.coordinator.coordinator import Coordinator
from triton_omni.coordinator.generation import Stages
from triton_omni.errors import StageFailed, parse_error
from triton_omni.jobs import Answer, Event, Failed, Order, RequestJob
from triton_omni.kv.store import SharedMemoryStore
from triton_omni.serving import wire
from triton_omni.serving.control import ControlServer, Instruction, Status, instruct
from triton_omni.serving.remote import RemoteWorker
from triton_omni.serving.triton import tensors
from triton_omni.serving.triton.worker import WorkerModel, reply_later

_log = logging.getLogger(__name__)


class CoordinatorModel(WorkerModel):
    def start(self) -> None:
        if self.checkpoint.folder == demo.CHECKPOINT:
            _log.info(demo.NOTICE)
        secret = self.folder.secret()
        self._stages = {
            name: RemoteWorker(name, tensors.caller(f"bagel_{name}"), secret) for name in ("ar", "dit")
        }
        stages = Stages(self._stages["ar"], self._stages["dit"], SharedMemoryStore(self.folder.path))
        store_bytes = self.folder.store_bytes(self.settings.kv_store_bytes)
        self._coordinator = Coordinator(self.checkpoint, stages, self.settings, store_bytes, self.metrics)
        self.serve(self._coordinator)
        self._probes = self.cleanup.enter_context(ThreadPoolExecutor(2, "health"))
        self.cleanup.callback(ControlServer(self.folder.control_socket("coordinator"), self._follow).close)
        for stage in self._stages.values():
            self.cleanup.callback(stage.close)  # added last, to close first

    def respond(self, request: Any, message: bytes) -> Any:
        if message == wire.HEALTH:
            reply_later(request, self._probes, self._check_health)
            return None
        call = wire.decode(message, Order | wire.Submit | wire.Abort | wire.Poll)
        if not isinstance(call, Order):
            return self.obey(request, call)

        sender = request.get_response_sender()

        def send_ending(event: Event) -> None:
            if isinstance(event, Answer):
                tensors.finish(sender, tensors.reply(wire.encode(event)))
            elif isinstance(event, Failed):
                tensors.finish(sender, tensors.failure(parse_error(event.message)))

        job = RequestJob(id=secrets.token_hex(8), request_id=tensors.request_id(request), order=call)
        self._coordinator.submit(job, send_ending)
        return None

    def _check_health(self) -> bytes:
        if refusal := self._coordinator.refusal:  # so that a balancer stops sending to a server that drains
            raise parse_error(refusal)
        for stage in self._stages.values():
            stage.ping()
        tensors.ping("preprocess", text_input=b"", modality=b"text")
        tensors.ping("postprocess", message=wire.HEALTH)
        if instruct(self.folder.control_socket("stream"), Instruction()) is None:
            raise StageFailed("stream: it does not answer")
        return b"ok"

    def _follow(self, instruction: Instruction) -> Status:
        for stage in self._stages.values():
            stage.start()
        if instruction.refuse_new:
            self._coordinator.refuse_new(instruction.refuse_new)
        if dead := self._stages.get(instruction.dead_stage or ""):
            dead.lose("its process died")
        if instruction.fail_admitted:
            self._coordinator.fail_admitted(instruction.fail_admitted)
        return Status(
            busy=self._coordinator.busy or not self.endpoint.delivered,
            lost_stages=tuple(name for name, stage in self._stages.items() if stage.lost),
        )
