"""The first and the last step of the `bagel` ensemble."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from triton_omni.api.errors import InvalidArgument, blame
from triton_omni.api.request import HEALTH
from triton_omni.api.result import Result, Trajectory, content_part
from triton_omni.jobs.messages import Answer
from triton_omni.kv import outbox
from triton_omni.rpc import wire
from triton_omni.runtime.metrics import count_failure
from triton_omni.serving.triton.backend import tensors
from triton_omni.serving.triton.backend.base import WatchedModel

_NO_TRAJECTORY = Trajectory(*(np.zeros(shape, np.float32) for shape in ((0, 0, 0), 0, 0)))


class Preprocess(WatchedModel):
    name = "preprocess"

    def is_ready(self) -> bool:
        """Report a drain for the whole server. No admitted request calls this model through BLS."""
        return not self.draining.is_set()

    def respond(self, request: Any) -> Any:
        payload = tensors.read_payload(request, self.settings, self.metrics, streams=False)
        if payload.inputs.get("modality") == "interleaved" and not self._declares("max_pictures"):
            error = InvalidArgument(
                "modality is 'interleaved': this model repository is too old for that; render it again"
            )
            count_failure(self.metrics, tensors.request_id(request), "interleaved", error)
            raise error
        return tensors.reply(wire.encode(payload))

    def _declares(self, name: str) -> bool:
        return any(each["name"] == name for each in self.config["input"])


class Postprocess(WatchedModel):
    name = "postprocess"

    def start(self) -> None:
        super().start()
        self._senders = self.cleanup.enter_context(ThreadPoolExecutor(self.settings.max_image_requests))

    def respond(self, request: Any) -> Any:
        if (message := tensors.read_message(request)) == HEALTH:
            return pb_utils.InferenceResponse([])
        answer: Answer = wire.decode(message, Answer)
        if answer.trajectory is None:
            return self._response(answer)
        # Triton writes a response in the thread that gives it, and a large one as JSON takes seconds.
        sender = tensors.sender_of(request)
        self._senders.submit(lambda: tensors.finish(sender, self._response(answer)))
        return None

    def _response(self, answer: Answer) -> Any:
        try:
            return self._outputs(answer.to_result(partial(outbox.take, self.folder.path)))
        except Exception as error:
            return tensors.failure(blame("postprocess", error))

    def _outputs(self, result: Result) -> Any:
        inputs, parts = result.info["request"], b""
        if inputs["modality"] == "interleaved":  # any other answer would only send its picture twice
            parts = msgspec.json.encode(
                [content_part(part, inputs["output_format"]) for part in result.contents]
            )
        trajectory = result.trajectory or _NO_TRAJECTORY  # an ensemble needs all of its outputs
        return tensors.outputs(
            result.info, result.text, result.image_bytes, result.latent, trajectory, parts=parts
        )
