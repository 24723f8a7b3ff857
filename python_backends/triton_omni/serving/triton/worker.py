"""A Triton model around a worker: it takes commands at once, and answers polls after returning early."""

import hmac
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from triton_omni.errors import InvalidArgument, RequestError
from triton_omni.jobs import Worker
from triton_omni.serving import wire
from triton_omni.serving.endpoint import Endpoint
from triton_omni.serving.triton import tensors
from triton_omni.serving.triton.base import Model

_CALLERS = 256  # each front's poll holds a thread, and threads are made only as they are needed


class WorkerModel(Model):
    def serve(self, worker: Worker[Any]) -> None:
        self.endpoint, self._secret = Endpoint(worker), self.folder.secret()
        self.threads = self.cleanup.enter_context(ThreadPoolExecutor(_CALLERS, "reply"))
        self.cleanup.callback(self.endpoint.close)
        self.cleanup.callback(worker.close)

    def execute(self, requests: list[Any]) -> list[Any] | None:
        (request,) = requests  # Triton batches nothing for a model whose max_batch_size is 0
        try:
            response = self.respond(request, tensors.read_message(request))
        except RequestError as error:
            response = tensors.failure(error)
        return None if response is None else [response]

    def respond(self, request: Any, message: bytes) -> Any:
        """Return the response, or None if it is sent later."""
        raise NotImplementedError

    def authorise(self, call: wire.Command | wire.Inquiry) -> None:
        if not hmac.compare_digest(call.secret.encode(), self._secret.encode()):
            raise InvalidArgument("message is not from this server; clients call bagel or bagel_stream")

    def obey(self, request: Any, call: wire.Command) -> Any:
        self.authorise(call)
        if isinstance(call, wire.Poll):
            reply_later(request, self.threads, lambda: wire.encode(self.poll(call)))
            return None
        self.endpoint.command(call)
        return tensors.reply(b"ok")

    def poll(self, call: wire.Poll) -> wire.Events:
        return self.endpoint.poll(call)


def reply_later(request: Any, threads: ThreadPoolExecutor, make_reply: Callable[[], bytes]) -> None:
    sender = request.get_response_sender()

    def send() -> None:
        try:
            response = tensors.reply(make_reply())
        except RequestError as error:
            response = tensors.failure(error)
        tensors.finish(sender, response)

    threads.submit(send)
