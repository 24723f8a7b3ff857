"""`bagel_coordinator`. Both public models go through it, so there is one admission and one store budget."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from triton_omni.api.errors import StageFailed, blame
from triton_omni.api.request import HEALTH
from triton_omni.bagel import demo
from triton_omni.coordinator.coordinator import Coordinator
from triton_omni.coordinator.generation import Stages
from triton_omni.jobs.messages import Answer, Event, Failed, RequestPayload, Worker
from triton_omni.kv.opening import open_store, store_budget
from triton_omni.rpc import wire
from triton_omni.rpc.cluster.handshake import StageCaller, identity, sample
from triton_omni.rpc.control import ControlServer, Instruction, Status, instruct
from triton_omni.rpc.remote import RemoteWorker
from triton_omni.rpc.server import WorkerServer
from triton_omni.runtime.metrics import Metric, record_counts
from triton_omni.serving.common.loaded_models import require_loaded, servers_args
from triton_omni.serving.triton.backend import calls, tensors
from triton_omni.serving.triton.backend.worker import WorkerModel, reply_later
from triton_omni.settings.placement import ReplicaPlace, inner_stages, local_replicas, shares_a_process

if TYPE_CHECKING:
    from triton_omni.rpc.cluster.remote_stages import RemoteStages
    from triton_omni.serving.triton.backend.tracing import Tracing

_log = logging.getLogger(__name__)


class CoordinatorModel(WorkerModel):
    name = "coordinator"

    def start(self) -> None:
        require_loaded(self.settings.name, inner_stages(self.settings), self.loaded)
        if self.checkpoint.folder == demo.CHECKPOINT:
            _log.info(demo.NOTICE)
        store_bytes = store_budget(self.settings, self.folder)
        self._store = open_store(self.settings, self.folder.path, self.metrics, store_bytes)
        self.cleanup.callback(self._store.close)
        secret = self.folder.secret()
        inner = {
            name: StageCaller(partial(self.call_stage, name), secret) for name in inner_stages(self.settings)
        }
        self._identities = {name: identity(name, self.checkpoint, self.settings) for name in inner}
        self._stages = {
            name: RemoteWorker(name, caller.call, secret, identity=self._identities[name])
            for name, caller in inner.items()
        }
        self._remote = None if len(inner) == 2 else self._find_remote_stages(inner)
        workers: dict[str, Worker[Any]] = {
            **self._stages,
            **(self._remote.stages if self._remote else {}),
        }
        if tracing := self._start_tracing():
            workers = {name: tracing.of_stage(worker) for name, worker in workers.items()}
        pool = self._remote and self._remote.stages.get("dit")
        replicas = pool.count if pool else lambda: 1
        stages = Stages(workers["ar"], workers["dit"], self._store, replicas, self._stages_agree)
        self._coordinator = Coordinator(
            self.checkpoint, stages, self.settings, store_bytes, self.metrics, self.folder.path
        )
        self._requests = tracing.of_coordinator(self._coordinator) if tracing else self._coordinator
        self.accept_calls()
        self._server = WorkerServer(self._requests, self.metrics)
        self.cleanup.callback(self._server.close)
        self._coordinator.decoder.start()
        self._probes = self.cleanup.enter_context(ThreadPoolExecutor(2, "health"))
        self.cleanup.callback(ControlServer(self.folder.control_socket("coordinator"), self._control).close)
        for part in filter(None, [*self._stages.values(), self._remote]):
            self.cleanup.callback(part.close)  # added last, to close first

    def _stages_agree(self) -> bool:
        return all(self.loaded.has_identity(name, ours) for name, ours in self._identities.items())

    def _start_tracing(self) -> "Tracing | None":
        """Read the exporter's options from Triton's command line, as Triton does not pass them to a model."""
        options = servers_args().opentelemetry
        if options is None:
            return None
        from triton_omni.serving.triton.backend.tracing import Tracing  # slow to import

        return self.cleanup.enter_context(closing(Tracing(options)))

    def _find_remote_stages(self, inner: dict[str, StageCaller]) -> "RemoteStages":
        from triton_omni.rpc.cluster.remote_stages import RemoteStages  # a single server does without gRPC

        for index in local_replicas(self.settings):  # Triton is ready once this returns
            while not ReplicaPlace(self.folder, index).socket.exists():
                time.sleep(0.05)
        if "ar" not in inner:
            self.metrics.record(Metric.KV_BLOCKS_IN_USE, 0)  # every server has the three idle gauges
        return RemoteStages(self.checkpoint, self.settings, self.folder, self._store, self.metrics, inner)

    def respond(self, request: Any) -> Any:
        if self._remote:
            self._remote.start()
        if (message := tensors.read_message(request)) == HEALTH:
            reply_later(request, self._probes, self._check_health)
            return None
        call = wire.decode(message, RequestPayload | wire.WorkerCall | wire.ChangeAdapter)
        if isinstance(call, wire.ChangeAdapter):
            self.authorise(call)
            reply_later(request, self.threads, partial(self._change_adapter, call), tensors.failure_reply)
            return None
        if not isinstance(call, RequestPayload):
            return self.handle(request, call, self._server.carry_out)

        sender = tensors.sender_of(request)

        def send_ending(event: Event) -> None:
            if isinstance(event, Answer):
                tensors.finish(sender, tensors.reply(wire.encode(event)))
            elif isinstance(event, Failed):
                tensors.finish(sender, tensors.failure(event.failure.error))

        unwatched = replace(call, inputs={**call.inputs, "previews": 0})
        self._requests.submit(tensors.request_job(request, unwatched), send_ending)
        return None

    def _change_adapter(self, call: wire.ChangeAdapter) -> bytes:
        try:
            if call.name:
                self._coordinator.adapters.change(call.name, call.upload)
            return wire.encode(wire.Adapters(self._coordinator.adapters.digests()))
        except OSError as error:
            raise blame("coordinator", error) from None

    def _check_health(self) -> bytes:
        if refusal := self._coordinator.refusal:  # so that a balancer stops sending to a server that drains
            raise refusal.error
        for stage in self._stages.values():
            stage.ping()
        if "mooncake" in self.settings.kv_store:
            with sample(self._store):
                pass
        if self._remote:
            self._remote.check_health()
        self.ping("preprocess", text_input=b"", modality=b"text")
        self.ping("postprocess", message=HEALTH)
        if self.loaded.pid("stream") is None:
            raise blame("stream", calls.not_loaded(self.model_name("stream")))
        if instruct(self.folder.control_socket("stream"), Instruction()) is None:
            raise StageFailed("stream: it does not answer")
        return b"ok"

    def _control(self, instruction: Instruction) -> Status:
        for part in filter(None, [*self._stages.values(), self._remote]):
            part.start()
        record_counts(self.metrics, instruction.counts)
        if instruction.refuse_new:
            self._coordinator.refuse_new(instruction.refuse_new)
            self.draining.set()
        if dead := self._stages.get(instruction.dead_stage or ""):
            dead.lose("its process died or froze")
            if dead.name == "ar" and shares_a_process(self.settings):
                self._stages["dit"].lose("the process that it shares with ar died or froze")
        if instruction.fail_admitted:
            self._coordinator.fail_admitted(instruction.fail_admitted)
        return Status(
            busy=self._coordinator.busy or self._server.busy,
            lost_stages=tuple(name for name, stage in self._stages.items() if stage.lost),
            engine_failure=self._remote.handshake.engine_failure if self._remote else None,
            engine_has_passed=self._remote is not None and None in self._remote.handshake.failures.values(),
        )
