"""A worker as other processes see it. `remote.RemoteWorker` is the other end."""

import hmac
import secrets
import threading
from collections import deque
from typing import Any

from triton_omni.errors import InvalidArgument, StageFailed
from triton_omni.jobs import Answer, Event, Failed, Worker
from triton_omni.kv.store import FULL_ADVICE
from triton_omni.serving.wire import POLL_WAIT_S, Abort, Events, Poll, Submit, encode


class Endpoint:
    def __init__(self, worker: Worker[Any], secret: str) -> None:
        self._worker, self._secret = worker, secret
        self._id = secrets.token_hex(8)
        self._changed = threading.Condition()
        self._unconfirmed: deque[Event] = deque()
        self._confirmed = 0  # how many events the caller has said that it has

    @property
    def delivered(self) -> bool:
        return not self._unconfirmed

    def authorise(self, call: Submit | Abort | Poll) -> None:
        if not hmac.compare_digest(call.secret.encode(), self._secret.encode()):
            raise InvalidArgument("message is not from this server; clients call bagel or bagel_stream")

    def command(self, call: Submit | Abort) -> None:
        if isinstance(call, Submit):
            self._worker.submit(call.job, self.emit)
        else:
            self._worker.abort(call.job_id)

    def emit(self, event: Event) -> None:
        with self._changed:
            self._unconfirmed.append(event)
            self._changed.notify_all()

    def poll(self, call: Poll) -> Events:
        """Wait a moment for events. An empty reply is the worker's heartbeat."""
        with self._changed:
            if call.worker_id == self._id:
                while self._confirmed < call.after and self._unconfirmed:
                    self._unconfirmed.popleft()
                    self._confirmed += 1
                if call.no_room:
                    self._give_up_largest_answer()
                self._changed.wait_for(lambda: self._unconfirmed, POLL_WAIT_S)
            return Events(self._id, self._confirmed + len(self._unconfirmed), tuple(self._unconfirmed))

    def _give_up_largest_answer(self) -> None:
        """Or it would hold up every event behind it."""
        if answers := [event for event in self._unconfirmed if isinstance(event, Answer)]:
            largest = max(answers, key=lambda answer: len(encode(answer)))
            failed = Failed(largest.job_id, str(StageFailed(FULL_ADVICE)))
            self._unconfirmed[self._unconfirmed.index(largest)] = failed
