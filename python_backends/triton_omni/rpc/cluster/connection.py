"""The connection to one replica in another server. It repeats the handshake whenever the replica is lost."""

import logging
import secrets
import threading
from functools import partial

from triton_omni.api.errors import Overloaded, RequestError, StageFailed
from triton_omni.client.endpoint import Endpoint
from triton_omni.client.over_grpc import GrpcTransport
from triton_omni.jobs.messages import Displaced, Emit, Job
from triton_omni.rpc import wire
from triton_omni.rpc.cluster.handshake import Handshake, StageCaller
from triton_omni.rpc.remote import RemoteWorker
from triton_omni.runtime.metrics import Metrics, record_counts
from triton_omni.runtime.threads import spawn

_log = logging.getLogger(__name__)

_ROUND_S = 0.25
_REFUSED_S = 2
_CALL_S = 8  # longer than the store's retries, so that a stage can report that its store is down
_NO_HANDSHAKE = "its handshake has not ended yet"


class ReplicaConnection:
    def __init__(
        self, stage: str, name: str, address: str, secret: str, handshake: Handshake, metrics: Metrics
    ) -> None:
        self.caller: StageCaller | None = None  # set from the replica's self-check until it is lost
        self.other_jobs = 0  # that the replica runs for other fronts
        self.listed = True  # an unlisted replica gets no new job, and is dropped after its last one
        self._stage, self.name, self._secret = stage, name, secret
        self._transport = GrpcTransport(Endpoint(address))
        self._handshake, self._metrics = handshake, metrics
        self._caller_id = secrets.token_hex(8)
        self._worker: RemoteWorker | None = None
        self._suspended: str | None = _NO_HANDSHAKE
        self._draining = False
        self._reported: str | None = _NO_HANDSHAKE
        self._closed = threading.Event()
        self._thread = spawn(f"replica-{name}", self._run)

    @property
    def unavailable(self) -> str | None:
        """The reason why the replica takes no work, or None if it does."""
        if self._draining:
            return "it is shutting down"
        if not self.listed:
            return "its URL no longer leads to it"
        return self._suspended or (worker.lost if (worker := self._worker) else _NO_HANDSHAKE)

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def submit(self, job: Job, emit: Emit) -> None:
        if worker := self._worker:
            worker.submit(job, emit)
        else:
            emit(Displaced.of(job.id, StageFailed(f"{self._stage}: {self.name}: {self.unavailable}")))

    def abort(self, job_id: str) -> None:
        if worker := self._worker:
            worker.abort(job_id)

    def suspend(self, reason: str) -> None:
        """Take no work until the replica has all of its ranks and has read from the store again."""
        self._suspended = reason

    def close(self) -> None:
        self._closed.set()

    def join(self) -> None:
        self._thread.join(2 * wire.POLL_WAIT_S)

    def _run(self) -> None:
        while self.listed and not self._closed.is_set():
            pause_s = _ROUND_S
            try:
                send = partial(self._transport.call, timeout_s=_CALL_S)
                call = partial(wire.call_stage, send, self._handshake.settings.name, self._stage)
                self._hold_session(StageCaller(call, self._secret))
            except (ConnectionError, Overloaded) as error:
                self._suspended = getattr(error, "detail", str(error))
            except RequestError as error:
                self._suspended, pause_s = error.detail, _REFUSED_S
            self.caller, self._draining = None, False
            self._report()
            self._closed.wait(pause_s)

    def _hold_session(self, caller: StageCaller) -> None:
        session = self._handshake.greet(self._stage, caller, self._caller_id)
        self._handshake.self_check(self._stage, caller, self.name)
        self.caller = caller
        worker = RemoteWorker(
            f"{self._stage}: {self.name}",
            caller.call,
            caller.secret,
            caller=self._caller_id,
            session=session,
            on_heartbeat=self._on_heartbeat,
        )
        self._suspended, self._worker = self._suspended or _NO_HANDSHAKE, worker
        worker.start()
        try:
            self._monitor(worker, caller)
        except (ConnectionError, RequestError) as error:
            worker.lose(getattr(error, "detail", str(error)))
            raise
        finally:
            worker.lose(self.unavailable or "the server is stopping")
            self._suspended = worker.lost

    def _monitor(self, worker: RemoteWorker, caller: StageCaller) -> None:
        while not worker.lost and (worker.busy or (self.listed and not self._draining)):
            if self._suspended:
                self._suspended = self._handshake.check_store(caller)
            self._report()
            if self._closed.wait(_ROUND_S):
                break
        if self._draining and not worker.lost:
            self._closed.wait(_ROUND_S)  # the replica waits for a poll that confirms its last ending

    def _on_heartbeat(self, heartbeat: wire.Events) -> None:
        self._draining, self.other_jobs = heartbeat.draining, heartbeat.other_jobs
        record_counts(self._metrics, heartbeat.counts)

    def _report(self) -> None:
        unavailable = self.unavailable
        if unavailable != self._reported and not self._closed.is_set():
            if unavailable:
                _log.warning("the %s replica %s is left out: %s", self._stage, self.name, unavailable)
            else:
                _log.info("the %s replica %s takes work", self._stage, self.name)
        self._reported = unavailable
