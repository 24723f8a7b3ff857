"""`bagel_coordinator`. Both public models go through it, so there is one admission and one store budget."""

import logging
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from triton_omni import demo
from triton_omni.coordinator.coordinator import Coordinator
from triton_omni.coordinator.generation import Stages
from triton_omni.errors import StageFailed, parse_error
from triton_omni.jobs import Answer, Event, Failed, Order, RequestJob, Worker
from triton_omni.metrics import Metric
from triton_omni.owned_store import open_owned_store
from triton_omni.serving import wire
from triton_omni.serving.cluster.vetting import Line, sample
from triton_omni.serving.control import ControlServer, Instruction, Status, instruct
from triton_omni.serving.placement import ReplicaPlace, inner_stages, local_replicas
from triton_omni.serving.remote import RemoteWorker
from triton_omni.serving.triton import tensors
from triton_omni.serving.triton.worker import WorkerModel, reply_later

if TYPE_CHECKING:
    from triton_omni.serving.cluster.outposts import Outposts

_log = logging.getLogger(__name__)


class CoordinatorModel(WorkerModel):
    def start(self) -> None:
        if self.checkpoint.folder == demo.CHECKPOINT:
            _log.info(demo.NOTICE)
        self._store, store_bytes = open_owned_store(self.settings, self.folder, self.metrics)
        self.cleanup.callback(self._store.close)
        secret = self.folder.secret()
        inner = {name: Line(tensors.caller(f"bagel_{name}"), secret) for name in inner_stages(self.settings)}
        self._stages = {name: RemoteWorker(name, line.call, secret) for name, line in inner.items()}
        self._outposts = None if len(inner) == 2 else self._find_outposts(inner)
        workers: dict[str, Worker[Any]] = {
            **self._stages,
            **(self._outposts.stages if self._outposts else {}),
        }
        stages = Stages(workers["ar"], workers["dit"], self._store)
        self._coordinator = Coordinator(self.checkpoint, stages, self.settings, store_bytes, self.metrics)
        self.serve(self._coordinator)
        self._probes = self.cleanup.enter_context(ThreadPoolExecutor(2, "health"))
        self.cleanup.callback(ControlServer(self.folder.control_socket("coordinator"), self._follow).close)
        for part in filter(None, [*self._stages.values(), self._outposts]):
            self.cleanup.callback(part.close)  # added last, to close first

    def _find_outposts(self, inner: dict[str, Line]) -> "Outposts":
        from triton_omni.serving.cluster.outposts import Outposts  # a single server does without gRPC

        for index in local_replicas(self.settings):  # Triton is ready once this returns
            while not ReplicaPlace(self.folder, index).socket.exists():
                time.sleep(0.05)
        if "ar" not in inner:
            self.metrics.record(Metric.KV_BLOCKS_IN_USE, 0)  # every server has the three idle gauges
        return Outposts(self.checkpoint, self.settings, self.folder, self._store, self.metrics, inner)

    def respond(self, request: Any, message: bytes) -> Any:
        if self._outposts:
            self._outposts.start()
        if message == wire.HEALTH:
            reply_later(request, self._probes, self._check_health)
            return None
        call = wire.decode(message, Order | wire.Command)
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
        if "mooncake" in self.settings.kv_store:
            with sample(self._store):
                pass
        if self._outposts:
            self._outposts.check_health()
        tensors.ping("preprocess", text_input=b"", modality=b"text")
        tensors.ping("postprocess", message=wire.HEALTH)
        if instruct(self.folder.control_socket("stream"), Instruction()) is None:
            raise StageFailed("stream: it does not answer")
        return b"ok"

    def _follow(self, instruction: Instruction) -> Status:
        for part in filter(None, [*self._stages.values(), self._outposts]):
            part.start()
        if instruction.refuse_new:
            self._coordinator.refuse_new(instruction.refuse_new)
        if dead := self._stages.get(instruction.dead_stage or ""):
            dead.lose("its process died")
        if instruction.fail_admitted:
            self._coordinator.fail_admitted(instruction.fail_admitted)
        return Status(
            busy=self._coordinator.busy or self.endpoint.busy,
            lost_stages=tuple(name for name, stage in self._stages.items() if stage.lost),
        )
