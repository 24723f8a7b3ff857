"""`bagel_stream`: the ensemble's three steps in one decoupled model, with progress and cancellation."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np

from triton_omni.api.errors import RequestError, blame
from triton_omni.api.result import Result, Trajectory
from triton_omni.jobs.messages import Answer, Event, Failed, Progress, Sample
from triton_omni.kv import outbox
from triton_omni.rpc.control import ControlServer, Instruction, Status
from triton_omni.rpc.remote import RemoteWorker
from triton_omni.runtime.threads import spawn
from triton_omni.serving.common.loaded_models import require_loaded
from triton_omni.serving.triton.backend import calls, tensors
from triton_omni.serving.triton.backend.base import BackendModel

_CANCELLATION_CHECK_S = 0.05
_PIECE_BYTES = 1 << 20
_NO_LATENT = np.zeros((0, 0), np.float32)


class _Responses:
    """One request's sender. The last response frees it in the server, so any later use would crash."""

    def __init__(self, sender: Any) -> None:
        self._sender, self._lock = sender, threading.Lock()
        self.samples: list[Future[None]] = []  # that have been given to the encoders

    def send(self, response: Any) -> None:
        with self._lock:
            if self._sender:
                self._sender.send(response)

    def is_cancelled(self) -> bool:
        with self._lock:
            return bool(self._sender and self._sender.is_cancelled())

    def finish(self, response: Any) -> None:
        with self._lock:
            sender, self._sender = self._sender, None
        tensors.finish(sender, response)


class Stream(BackendModel):
    name = "stream"

    def start(self) -> None:
        require_loaded(self.settings.name, ["coordinator"], self.loaded)
        self._open: dict[str, _Responses] = {}
        self._encoders = self.cleanup.enter_context(ThreadPoolExecutor(2, "encode"))
        # A trajectory may take seconds to send, so each has a thread to itself.
        self._senders = self.cleanup.enter_context(ThreadPoolExecutor(self.settings.max_image_requests))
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
                payload = tensors.read_payload(request, self.settings, self.metrics, streams=True)
            except RequestError as error:
                tensors.finish(sender, tensors.failure(error))
                continue
            job = tensors.request_job(request, payload)
            self._open[job.id] = _Responses(sender)
            self._coordinator.submit(job, self._relay)

    def _control(self, instruction: Instruction) -> Status:
        if instruction.dead_stage == self._coordinator.name:
            self._coordinator.lose("its process died or froze")
        return Status(busy=bool(self._open), lost_stages=())

    def _relay(self, event: Event) -> None:
        if (responses := self._open.get(event.job_id)) is None:
            if isinstance(event, Sample) and event.trajectory:
                outbox.discard(self.folder.path, event.trajectory)
            return  # it ended when a piece could not be sent
        match event:
            case Progress():
                self._send_progress(responses, event)
            case Sample():  # encoding stays off this thread, which relays every stream
                earlier, threads = [*responses.samples], self._senders if event.trajectory else self._encoders
                responses.samples.append(threads.submit(self._send_sample, responses, event, earlier))
            case Failed():
                self._end(event.job_id, tensors.failure(event.failure.error))

    def _send_progress(self, responses: _Responses, progress: Progress) -> None:
        if progress.info["event"] == "preview" and not progress.preview:
            return  # it found no room on its way here
        try:
            file = progress.preview or progress.picture
            responses.send(tensors.outputs(progress.info, progress.text, file, _NO_LATENT))
        except Exception as error:
            if not progress.preview:  # with any other piece missing, the answer would be wrong
                self._give_up(progress.job_id, calls.named(error))

    def _send_sample(self, responses: _Responses, sample: Sample, earlier: list[Future[None]]) -> None:
        try:
            result = sample.to_result(partial(outbox.take, self.folder.path))
            unsent = result.image_bytes if result.info["request"]["modality"] == "image" else b""
            response = tensors.outputs({"event": "done", **result.info}, "", unsent, result.latent)
        except Exception as error:
            self._give_up(sample.job_id, blame("postprocess", error))
            return
        try:
            for piece in _trajectory_events(result):
                responses.send(piece)
            if not isinstance(sample, Answer):
                responses.send(response)
                return
        except Exception as error:
            self._give_up(sample.job_id, calls.named(error))
            return
        wait(earlier)
        self._end(sample.job_id, response)

    def _give_up(self, job_id: str, error: RequestError) -> None:
        self._coordinator.abort(job_id)
        self._end(job_id, tensors.failure(error))

    def _end(self, job_id: str, response: Any) -> None:
        if responses := self._open.pop(job_id, None):
            responses.finish(response)

    def _forward_cancellations(self) -> None:
        while not self._closed.wait(_CANCELLATION_CHECK_S):
            for job_id, responses in self._open.copy().items():
                if responses.is_cancelled():
                    self._coordinator.abort(job_id)


def _trajectory_events(result: Result) -> Iterator[Any]:
    """Cut a trajectory into pieces, as one large response would hold the locks that other streams need."""
    if not (whole := result.trajectory):
        return
    names: dict[str, Any] = {key: result.info[key] for key in ("request_id", "sample") if key in result.info}
    info = {"event": "trajectory", **names, "part": len(result.contents) - 1}
    count = max(_PIECE_BYTES // whole.latents[0].nbytes, 1)
    for start in range(0, len(whole.latents), count):
        piece = Trajectory(*(values[start : start + count] for values in whole))
        yield tensors.outputs(info, "", b"", _NO_LATENT, piece)
