"""Between Triton's requests and responses and our own types."""

import base64
import json
import logging
import os
import re
import secrets
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from triton_omni import intake
from triton_omni.errors import (
    InvalidArgument,
    Overloaded,
    RequestError,
    StageFailed,
    blame,
    parse_error,
    quote,
)
from triton_omni.jobs import Order
from triton_omni.kv.store import FULL_ADVICE
from triton_omni.metrics import Metric, Metrics
from triton_omni.request import Request
from triton_omni.settings import Settings
from triton_omni.validation import unknown_name

_log = logging.getLogger(__name__)

_LIST_INPUTS = ("stop", "cfg_interval")
_LARGE_BYTES = 64 << 10
_sending_large = threading.Lock()


def read_order(request: Any, settings: Settings, metrics: Metrics) -> Order:
    """Check a request to a public model, and count it if it is refused."""
    arrays = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
    sources = arrays.pop("images", [])
    try:
        _refuse_parameters(request)
        inputs = {name: _input(name, values) for name, values in arrays.items()}
        return intake.take_order(inputs, sources, settings)
    except RequestError as error:
        modality = "text" if arrays.get("modality") == [b"text"] else "image"
        metrics.record(Metric.REQUESTS_TOTAL, modality=modality, outcome=error.code)
        _log.info("request %s: %s", request_id(request), error)
        raise


def _refuse_parameters(request: Any) -> None:
    """The generate endpoints turn a key that names no input into a parameter, which would be ignored."""
    try:
        names = json.loads(request.parameters() or "{}")
    except ValueError:
        raise InvalidArgument("parameters are not accepted; every setting is an input") from None
    for name in names:
        if name in Request.model_fields:
            raise InvalidArgument(f"{name} was sent as a parameter; it must be an input")
        raise InvalidArgument(unknown_name(name, ["images", *Request.model_fields], "input"))


def _input(name: str, values: list[Any]) -> Any:
    try:
        values = [value.decode() if isinstance(value, bytes) else value for value in values]
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{name} is {quote(error.object)}: must be valid UTF-8") from None
    return values if name in _LIST_INPUTS else values[0]


def request_id(request: Any) -> str:
    """The client's id if it is harmless in a log line, else a new one."""
    try:
        given: str = request.request_id()
    except UnicodeDecodeError:
        given = ""
    return given if re.fullmatch(r"[\w.:/=+-]{1,128}", given, re.ASCII) else secrets.token_hex(8)


def outputs(info: dict[str, Any], text: str, file: bytes, latent: NDArray[np.float32]) -> Any:
    strings = {
        "image": base64.b64encode(file),
        "text_output": text.encode(),
        "info": json.dumps(info).encode(),
    }
    tensors = [_bytes_tensor(name, value) for name, value in strings.items()]
    return pb_utils.InferenceResponse([*tensors, pb_utils.Tensor("latent", latent)])


def read_message(request: Any) -> bytes:
    message: bytes = pb_utils.get_input_tensor_by_name(request, "message").as_numpy()[0]
    return message


def reply(data: bytes) -> Any:
    return pb_utils.InferenceResponse([_bytes_tensor("reply", data)])


def failure(error: RequestError) -> Any:
    codes = {InvalidArgument: pb_utils.TritonError.INVALID_ARG, Overloaded: pb_utils.TritonError.UNAVAILABLE}
    code = codes.get(type(error), pb_utils.TritonError.INTERNAL)
    return pb_utils.InferenceResponse([], error=pb_utils.TritonError(str(error), code))


def finish(sender: Any, response: Any) -> None:
    """Send a request's last response. Triton allows one try, so a large one's room is made first."""
    arrays = [tensor.as_numpy() for tensor in response.output_tensors()]
    size = sum(len(array[0]) if array.dtype == object else array.nbytes for array in arrays)
    if size < _LARGE_BYTES:
        _send_last(sender, response)
        return
    with _sending_large:
        _send_last(sender, response if _make_room(size) else failure(StageFailed(FULL_ADVICE)))


def _make_room(size: int) -> bool:
    """A call is put in this process's region before it is refused, and a region never shrinks again."""
    try:
        _call("bagel_no_such_model", pb_utils.Tensor("room", np.zeros(size + _LARGE_BYTES, np.uint8)))
    except RequestError as error:
        return error.detail != FULL_ADVICE
    return True


def _send_last(sender: Any, response: Any) -> None:
    try:
        sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    except pb_utils.TritonModelException as error:
        _log.error("a last response could not be sent: %s", error)
        if named(error).detail == FULL_ADVICE:
            os._exit(1)  # its client would wait for ever, unless a restart closes the connection


def named(error: Exception) -> RequestError:
    """Triton's exceptions lose error codes; our texts carry them."""
    return StageFailed(FULL_ADVICE) if "shared memory pool" in str(error) else parse_error(str(error))


def caller(model: str) -> Callable[[bytes], bytes]:
    """A function that sends one message to an inner model."""

    def call(message: bytes) -> bytes:
        response = _call(model, _bytes_tensor("message", message))
        data: bytes = pb_utils.get_output_tensor_by_name(response, "reply").as_numpy()[0]
        return data

    return call


def ping(model: str, **inputs: bytes) -> None:
    """Raise unless `model` answers."""
    try:
        _call(f"bagel_{model}", *(_bytes_tensor(name, value) for name, value in inputs.items()))
    except RequestError as error:
        raise blame(model, error) from None


def _call(model: str, *inputs: Any) -> Any:
    request = pb_utils.InferenceRequest(model_name=model, inputs=list(inputs), requested_output_names=[])
    try:
        response = request.exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
    except pb_utils.TritonModelException as error:
        raise named(error) from None
    return response


def _bytes_tensor(name: str, value: bytes) -> Any:
    return pb_utils.Tensor(name, np.array([value], object))
