"""The first and the last step of the `bagel` ensemble."""

from typing import Any

import triton_python_backend_utils as pb_utils

from triton_omni.errors import RequestError, blame
from triton_omni.jobs import Answer
from triton_omni.result import to_result
from triton_omni.serving import wire
from triton_omni.serving.triton import tensors
from triton_omni.serving.triton.base import Model


class Preprocess(Model):
    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._respond, requests))

    def _respond(self, request: Any) -> Any:
        try:
            return tensors.reply(wire.encode(tensors.read_order(request, self.settings, self.metrics)))
        except RequestError as error:
            return tensors.failure(error)


class Postprocess(Model):
    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._respond, requests))

    def _respond(self, request: Any) -> Any:
        if (message := tensors.read_message(request)) == wire.HEALTH:
            return pb_utils.InferenceResponse([])
        try:
            result = to_result(wire.decode(message, Answer))
        except Exception as error:
            return tensors.failure(blame("postprocess", error))
        return tensors.outputs(result.info, result.text, result.image_bytes, result.latent)
