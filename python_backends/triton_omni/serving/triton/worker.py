"""A Triton model around a worker: it takes commands at once, and answers polls after returning early."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from triton_omni.errors import RequestError
from triton_omni.jobs import Worker
from triton_omni.serving import wire
from triton_omni.serving.endpoint import Endpoint
from triton_omni.serving.triton import tensors
from triton_omni.serving.triton.base import Model


class WorkerModel(Model):
    def serve(self, worker: Worker[Any]) -> None:
        self.endpoint = Endpoint(worker, self.folder.secret())
        self._pollers = self.cleanup.enter_context(ThreadPoolExecutor(4, "poll"))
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
        if message == wire.HEALTH:
            return tensors.reply(b"ok")
        return self.obey(request, wire.decode(message, wire.Submit | wire.Abort | wire.Poll))

    def obey(self, request: Any, call: wire.Submit | wire.Abort | wire.Poll) -> Any:
        self.endpoint.authorise(call)
        if isinstance(call, wire.Poll):
            reply_later(request, self._pollers, lambda: wire.encode(self.endpoint.poll(call)))
            return None
        self.endpoint.command(call)
        return tensors.reply(b"ok")


def reply_later(request: Any, threads: ThreadPoolExecutor, make_reply: Callable[[], bytes]) -> None:
    sender = request.get_response_sender()

    def send() -> None:
        try:
            response = tensors.reply(make_reply())
        except RequestError as error:
            response = tensors.failure(error)
        tensors.finish(sender, response)

    threads.submit(send)
