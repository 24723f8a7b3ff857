"""`bagel_stream`: the ensemble's three steps in one decoupled model, with progress and cancellation."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from triton_omni.api.errors import RequestError, blame
from triton_omni.jobs.messages import Answer, Event, Failed, Progress, Sample
from triton_omni.rpc.control import ControlServer, Instruction, Status
from triton_omni.rpc.remote import RemoteWorker
from triton_omni.runtime.threads import spawn
from triton_omni.serving.common.loaded_models import require_loaded
from triton_omni.serving.triton.backend import calls, tensors
from triton_omni.serving.triton.backend.base import BackendModel

_CANCELLATION_CHECK_S = 0.05
_NO_LATENT = np.zeros((0, 0), np.float32)


@dataclass
class _Client:
    sender: Any
    samples: list[Future[None]] = field(default_factory=list)  # that are being encoded and sent


class Stream(BackendModel):
    name = "stream"

    def start(self) -> None:
        require_loaded(self.settings.name, ["coordinator"], self.loaded)
        # The last response frees a sender in the server, so asking it anything afterwards would crash.
        self._lock = threading.Lock()
        self._clients: dict[str, _Client] = {}
        self._encoders = self.cleanup.enter_context(ThreadPoolExecutor(2, "encode"))
        self._coordinator = RemoteWorker(
            "coordinator", tensors.caller(self.model_name("coordinator")), self.folder.secret()
        )
        self._closed = threading.Event()
        watcher = spawn("cancellations", self._forward_cancellations)
        self.cleanup.callback(watcher.join)
        self.cleanup.callback(self._closed.set)
        self.cleanup.callback(ControlServer(self.folder.control_socket("stream"), self._control).close)
        self.cleanup.callback(self._coordinator.close)  # added last, to close first

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = tensors.sender_of(request)
            try:
                payload = tensors.read_payload(request, self.settings, self.metrics)
            except RequestError as error:
                tensors.finish(sender, tensors.failure(error))
                continue
            job = tensors.request_job(request, payload)
            with self._lock:
                self._clients[job.id] = _Client(sender)
            self._coordinator.submit(job, self._relay)

    def _control(self, instruction: Instruction) -> Status:
        if instruction.dead_stage == self._coordinator.name:
            self._coordinator.lose("its process died or froze")
        return Status(busy=bool(self._clients), lost_stages=())

    def _relay(self, event: Event) -> None:
        if (client := self._clients.get(event.job_id)) is None:
            return  # it ended when a piece could not be sent
        match event:
            case Progress() if event.preview or event.info["event"] != "preview":  # unless it found no room
                response = tensors.outputs(event.info, event.text, event.preview, _NO_LATENT)
                self._send(event.job_id, response, is_needed=not event.preview)
            case Sample():  # encoding stays off this thread, which relays every stream
                client.samples.append(self._encoders.submit(self._send_sample, event, [*client.samples]))
            case Failed():
                self._end(event.job_id, tensors.failure(event.failure.error))

    def _send_sample(self, sample: Sample, earlier: list[Future[None]]) -> None:
        try:
            result = sample.to_result()
            response = tensors.outputs(
                {"event": "done", **result.info}, "", result.image_bytes, result.latent
            )
        except Exception as error:
            self._give_up(sample.job_id, blame("postprocess", error))
            return
        if isinstance(sample, Answer):
            wait(earlier)
            self._end(sample.job_id, response)
        else:
            self._send(sample.job_id, response)

    def _send(self, job_id: str, response: Any, is_needed: bool = True) -> None:
        try:
            with self._lock:
                if client := self._clients.get(job_id):
                    client.sender.send(response)
        except Exception as error:
            if is_needed:
                self._give_up(job_id, calls.named(error))

    def _give_up(self, job_id: str, error: RequestError) -> None:
        self._coordinator.abort(job_id)
        self._end(job_id, tensors.failure(error))

    def _end(self, job_id: str, response: Any) -> None:
        with self._lock:
            client = self._clients.pop(job_id, None)
        if client:
            tensors.finish(client.sender, response)

    def _forward_cancellations(self) -> None:
        while not self._closed.wait(_CANCELLATION_CHECK_S):
            with self._lock:
                cancelled = [job_id for job_id, each in self._clients.items() if each.sender.is_cancelled()]
            for job_id in cancelled:
                self._coordinator.abort(job_id)
