"""A Triton model that holds a worker. It answers submits and aborts at once, and polls from a thread."""

import hmac
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from triton_omni.api.errors import InvalidArgument, RequestError
from triton_omni.rpc import wire
from triton_omni.serving.triton.backend import tensors
from triton_omni.serving.triton.backend.base import BackendModel

_CALLERS = 256  # each front's poll holds a thread, and threads are made only as they are needed


class WorkerModel(BackendModel):
    def accept_calls(self) -> None:
        """Call this before the worker starts, so that the reply threads are closed after it."""
        self._secret = self.folder.secret()
        self.threads = self.cleanup.enter_context(ThreadPoolExecutor(_CALLERS, "reply"))

    def knows_the_secret(self, call: wire.Call) -> bool:
        return hmac.compare_digest(call.secret.encode(), self._secret.encode())

    def authorise(self, call: wire.Call) -> None:
        if not self.knows_the_secret(call):
            raise InvalidArgument("message is not from this server; clients call bagel or bagel_stream")

    def handle(
        self, request: Any, call: wire.WorkerCall, carry_out: Callable[[wire.WorkerCall], bytes]
    ) -> Any:
        self.authorise(call)
        if isinstance(call, wire.Poll):
            reply_later(request, self.threads, lambda: carry_out(call), tensors.failure_reply)
            return None
        return tensors.reply(carry_out(call))


def reply_later(
    request: Any,
    threads: ThreadPoolExecutor,
    make_reply: Callable[[], bytes],
    fail: Callable[[RequestError], Any] = tensors.failure,
) -> None:
    sender = tensors.sender_of(request)

    def send() -> None:
        try:
            response = tensors.reply(make_reply())
        except RequestError as error:
            response = fail(error)
        tensors.finish(sender, response, fail)

    threads.submit(send)
