"""One replica in another server: vetted, used until it is lost, and then vetted again."""

import logging
import secrets
import threading
from contextlib import closing

from triton_omni.coordinator.errand import Displaced
from triton_omni.errors import Overloaded, RequestError, StageFailed
from triton_omni.jobs import Emit, Job
from triton_omni.metrics import Metric, Metrics
from triton_omni.serving import wire
from triton_omni.serving.cluster.channel import Channel
from triton_omni.serving.cluster.vetting import Line, Vetting
from triton_omni.serving.remote import RemoteWorker

_log = logging.getLogger(__name__)

_ROUND_S = 0.25
_REFUSED_S = 2
_UNVETTED = "it has not been vetted yet"


class Link:
    def __init__(
        self, stage: str, name: str, address: str, secret: str, vetting: Vetting, metrics: Metrics
    ) -> None:
        self.line: Line | None = None  # from its self-check until it is lost
        self.other_jobs = 0
        self.listed = True  # if not, it gets no new job, and is dropped after its last one
        self._stage, self._name, self._address, self._secret = stage, name, address, secret
        self._vetting, self._metrics = vetting, metrics
        self._caller = secrets.token_hex(8)
        self._worker: RemoteWorker | None = None
        self._doubt: str | None = _UNVETTED
        self._draining = False
        self._reported: str | None = _UNVETTED
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_in_touch, name=f"link-{name}", daemon=True)
        self._thread.start()

    @property
    def trouble(self) -> str | None:
        if self._draining:
            return "it is shutting down"
        if not self.listed:
            return "its URL no longer leads to it"
        return self._doubt or (worker.lost if (worker := self._worker) else _UNVETTED)

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def submit(self, job: Job, emit: Emit) -> None:
        if worker := self._worker:
            worker.submit(job, emit)
        else:
            emit(Displaced(job.id, str(StageFailed(f"{self._stage}: {self._name}: {self.trouble}"))))

    def abort(self, job_id: str) -> None:
        if worker := self._worker:
            worker.abort(job_id)

    def doubt(self, reason: str) -> None:
        self._doubt = reason

    def close(self) -> None:
        self._closed.set()

    def join(self) -> None:
        self._thread.join(2 * wire.POLL_WAIT_S)

    def _keep_in_touch(self) -> None:
        while self.listed and not self._closed.is_set():
            pause_s = _ROUND_S
            try:
                with closing(Channel(self._address, self._stage)) as channel:
                    self._hold_session(Line(channel, self._secret))
            except (ConnectionError, Overloaded) as error:
                self._doubt = getattr(error, "detail", str(error))
            except RequestError as error:
                self._doubt, pause_s = error.detail, _REFUSED_S
            self.line, self._draining = None, False
            self._report()
            self._closed.wait(pause_s)

    def _hold_session(self, line: Line) -> None:
        session = self._vetting.greet(self._stage, line, self._caller)
        self._vetting.self_check(self._stage, line, self._name)
        self.line = line
        worker = RemoteWorker(
            f"{self._stage}: {self._name}",
            line.call,
            line.secret,
            caller=self._caller,
            session=session,
            on_heartbeat=self._note,
        )
        self._doubt, self._worker = self._doubt or _UNVETTED, worker
        worker.start()
        try:
            self._tend(worker, line)
        except (ConnectionError, RequestError) as error:
            worker.lose(getattr(error, "detail", str(error)))
            raise
        finally:
            worker.lose(self.trouble or "the server is stopping")
            self._doubt = worker.lost

    def _tend(self, worker: RemoteWorker, line: Line) -> None:
        while not worker.lost and (worker.busy or (self.listed and not self._draining)):
            if self._doubt:
                self._doubt = self._vetting.check_store(line)
            self._report()
            if self._closed.wait(_ROUND_S):
                break
        if self._draining and not worker.lost:
            self._closed.wait(_ROUND_S)  # it waits to hear that its last ending has arrived

    def _note(self, heartbeat: wire.Events) -> None:
        self._draining, self.other_jobs = heartbeat.draining, heartbeat.other_jobs
        for name, labels, increase in heartbeat.counts:
            self._metrics.record(Metric[name], increase, **labels)

    def _report(self) -> None:
        trouble = self.trouble
        if trouble != self._reported and not self._closed.is_set():
            if trouble:
                _log.warning("the %s replica %s is left out: %s", self._stage, self._name, trouble)
            else:
                _log.info("the %s replica %s takes work", self._stage, self._name)
        self._reported = trouble
