"""The first and the last step of the `bagel` ensemble."""

from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from triton_omni.api.errors import InvalidArgument, blame
from triton_omni.api.request import HEALTH
from triton_omni.api.result import content_part
from triton_omni.jobs.messages import Answer
from triton_omni.rpc import wire
from triton_omni.rpc.control import ControlServer, Status
from triton_omni.runtime.metrics import count_failure
from triton_omni.serving.triton.backend import tensors
from triton_omni.serving.triton.backend.base import BackendModel


class _Watched(BackendModel):
    """Its control socket only tells the launcher that it is not frozen."""

    def start(self) -> None:
        socket = self.folder.control_socket(self.name)
        self.cleanup.callback(ControlServer(socket, lambda _: Status(busy=False, lost_stages=())).close)


class Preprocess(_Watched):
    name = "preprocess"

    def is_ready(self) -> bool:
        """Report a drain for the whole server. No admitted request calls this model through BLS."""
        return not self.draining.is_set()

    def respond(self, request: Any) -> Any:
        payload = tensors.read_payload(request, self.settings, self.metrics)
        if payload.inputs.get("modality") == "interleaved" and not self._declares("max_pictures"):
            error = InvalidArgument(
                "modality is 'interleaved': this model repository is too old for that; render it again"
            )
            count_failure(self.metrics, tensors.request_id(request), "interleaved", error)
            raise error
        return tensors.reply(wire.encode(payload))

    def _declares(self, name: str) -> bool:
        return any(each["name"] == name for each in self.config["input"])


class Postprocess(_Watched):
    name = "postprocess"

    def respond(self, request: Any) -> Any:
        if (message := tensors.read_message(request)) == HEALTH:
            return pb_utils.InferenceResponse([])
        try:
            result = wire.decode(message, Answer).to_result()
        except Exception as error:
            raise blame("postprocess", error) from None
        inputs, parts = result.info["request"], b""
        if inputs["modality"] == "interleaved":  # any other answer would only send its picture twice
            parts = msgspec.json.encode(
                [content_part(part, inputs["output_format"]) for part in result.contents]
            )
        return tensors.outputs(result.info, result.text, result.image_bytes, result.latent, parts=parts)
