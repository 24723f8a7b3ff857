"""`bagel_stream`: the ensemble's three steps in one decoupled model, with progress and cancellation."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from triton_omni.api.errors import RequestError, blame
from triton_omni.jobs.messages import Answer, Event, Failed, Progress
from triton_omni.rpc.control import ControlServer, Instruction, Status
from triton_omni.rpc.remote import RemoteWorker
from triton_omni.runtime.threads import spawn
from triton_omni.serving.common.loaded_models import require_loaded
from triton_omni.serving.triton.backend import calls, tensors
from triton_omni.serving.triton.backend.base import BackendModel

_CANCELLATION_CHECK_S = 0.05
_NO_LATENT = np.zeros((0, 0), np.float32)


class Stream(BackendModel):
    name = "stream"

    def start(self) -> None:
        require_loaded(self.settings.name, ["coordinator"], self.loaded)
        # The last response frees a sender in the server, so asking it anything afterwards would crash.
        self._lock = threading.Lock()
        self._senders: dict[str, Any] = {}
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
                self._senders[job.id] = sender
            self._coordinator.submit(job, self._relay)

    def _control(self, instruction: Instruction) -> Status:
        if instruction.dead_stage == self._coordinator.name:
            self._coordinator.lose("its process died or froze")
        return Status(busy=bool(self._senders), lost_stages=())

    def _relay(self, event: Event) -> None:
        if event.job_id not in self._senders:
            return  # it ended when a piece could not be sent
        match event:
            case Progress():
                self._send_progress(event)
            case Answer():
                self._encoders.submit(self._send_answer, event)  # off the thread that relays every stream
            case Failed():
                self._end(event.job_id, tensors.failure(event.failure.error))

    def _send_progress(self, progress: Progress) -> None:
        if progress.info["event"] == "preview" and not progress.preview:
            return  # it found no room on its way here
        try:
            self._senders[progress.job_id].send(
                tensors.outputs(progress.info, progress.text, progress.preview, _NO_LATENT)
            )
        except Exception as error:
            if progress.preview:
                return
            self._coordinator.abort(progress.job_id)  # with a piece missing, the answer would be wrong
            self._end(progress.job_id, tensors.failure(calls.named(error)))

    def _send_answer(self, answer: Answer) -> None:
        try:
            result = answer.to_result()
            response = tensors.outputs(
                {"event": "done", **result.info}, "", result.image_bytes, result.latent
            )
        except Exception as error:
            response = tensors.failure(blame("postprocess", error))
        self._end(answer.job_id, response)

    def _end(self, job_id: str, response: Any) -> None:
        with self._lock:
            sender = self._senders.pop(job_id)
        tensors.finish(sender, response)

    def _forward_cancellations(self) -> None:
        while not self._closed.wait(_CANCELLATION_CHECK_S):
            with self._lock:
                cancelled = [job_id for job_id, sender in self._senders.items() if sender.is_cancelled()]
            for job_id in cancelled:
                self._coordinator.abort(job_id)
