"""Between Triton's requests and responses and our own types."""

import base64
import json
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from triton_omni.api.conversation import Part
from triton_omni.api.errors import (
    InvalidArgument,
    Overloaded,
    Reason,
    RequestError,
    quote,
)
from triton_omni.api.request import Request, checked_samples, modality_label
from triton_omni.api.result import Trajectory
from triton_omni.api.tensors import INPUTS
from triton_omni.api.validation import unknown_name
from triton_omni.jobs import intake
from triton_omni.jobs.messages import CALL_PARAMETER, CallInfo, Failure, RequestJob, RequestPayload
from triton_omni.kv.store import store_full
from triton_omni.rpc import wire
from triton_omni.runtime.metrics import Metrics, count_failure
from triton_omni.serving.triton.backend import calls
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

_GENERATE_PARAMETERS = ("id", "stream")  # Triton itself echoes the first; the URL decides the second
_LARGE_BYTES = 64 << 10
_sending_large = threading.Lock()


def read_payload(request: Any, settings: Settings, metrics: Metrics, *, streams: bool) -> RequestPayload:
    """Check a request to a public model, and count it if it is refused."""
    arrived = time.monotonic()
    arrays = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
    sources, (mask,) = arrays.pop("images", []), arrays.pop("mask", [None])
    try:
        parameters = _parameters(request)
        call, earlier = _read_call(parameters, arrays)
        if call.samples > 1 and not streams:
            raise InvalidArgument(f"n is {call.samples}: only {settings.name}_stream gives several answers")
        inputs = {name: _input(name, values) for name, values in arrays.items()}
        payload = intake.make_payload(inputs, sources, settings, earlier, mask)
        inputs = payload.inputs
        if timeout_ms := _timeout_ms(parameters.get("timeout", request.timeout())):
            inputs = {**inputs, "timeout_ms": min(timeout_ms, inputs.get("timeout_ms") or timeout_ms)}
        return RequestPayload(inputs, payload.parts, arrived - call.waited_s, call)
    except RequestError as error:
        modality = modality_label(b"".join(arrays.get("modality", [])).decode(errors="replace"))
        count_failure(metrics, request_id(request), modality, error)
        raise


def _parameters(request: Any) -> dict[str, Any]:
    """The generate endpoints turn a key that names no input into a parameter, which would be ignored."""
    try:
        parameters: dict[str, Any] = json.loads(request.parameters() or "{}")
    except ValueError:
        raise InvalidArgument("parameters are not accepted; every setting is an input") from None
    for name in parameters:
        if name in Request.model_fields:
            raise InvalidArgument(f"{name} was sent as a parameter; it must be an input")
        if name not in (CALL_PARAMETER, "n", "timeout", *_GENERATE_PARAMETERS):
            raise InvalidArgument(unknown_name(name, INPUTS, "input"))
    return parameters


def _timeout_ms(microseconds: object) -> int:
    """Triton's `timeout`, which the generate endpoints pass on as an ordinary parameter. 0 is none."""
    if type(microseconds) is not int or microseconds < 0:
        raise InvalidArgument(f"timeout is {quote(microseconds)}: must be a whole number of microseconds")
    return min(-(-microseconds // 1000), 2**31 - 1)


def _read_call(parameters: dict[str, Any], arrays: dict[str, Any]) -> tuple[CallInfo, list[Part]]:
    """If an OpenAI route has sent the request, take its parts out of `arrays`."""
    if CALL_PARAMETER not in parameters:
        return CallInfo(checked_samples(parameters.get("n", 1))), []
    try:
        call = msgspec.json.decode(str(parameters[CALL_PARAMETER]), type=CallInfo)
        return call, msgspec.msgpack.decode(arrays.pop("messages")[0], type=list[Part])
    except (KeyError, ValueError, RecursionError):
        raise InvalidArgument(f"{CALL_PARAMETER} is the server's own parameter") from None


def _input(name: str, values: list[Any]) -> Any:
    try:
        values = [value.decode() if isinstance(value, bytes) else value for value in values]
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{name} is {quote(error.object)}: must be valid UTF-8") from None
    return values[0] if INPUTS[name].length == 1 else values


def request_job(request: Any, payload: RequestPayload) -> RequestJob:
    trace = json.loads(request.trace().get_context() or "{}")
    return RequestJob(id=secrets.token_hex(8), request_id=request_id(request), payload=payload, trace=trace)


def request_id(request: Any) -> str:
    """The client's id if it is harmless in a log line, else a new one."""
    try:
        given: str = request.request_id()
    except UnicodeDecodeError:
        given = ""
    return given if re.fullmatch(r"[\w.:/=+-]{1,128}", given, re.ASCII) else secrets.token_hex(8)


def outputs(
    info: dict[str, Any],
    text: str,
    file: bytes,
    latent: NDArray[np.float32],
    trajectory: Trajectory | None = None,
    **more: bytes,
) -> Any:
    strings = {
        "image": base64.b64encode(file),
        "text_output": text.encode(),
        "info": json.dumps(info).encode(),
        **more,
    }
    tensors = [_bytes_tensor(name, value) for name, value in strings.items()]
    arrays = {"latent": latent, **(trajectory.outputs if trajectory else {})}
    return pb_utils.InferenceResponse([*tensors, *(pb_utils.Tensor(*each) for each in arrays.items())])


def read_message(request: Any) -> bytes:
    message: bytes = pb_utils.get_input_tensor_by_name(request, "message").as_numpy()[0]
    return message


def reply(data: bytes) -> Any:
    return pb_utils.InferenceResponse([_bytes_tensor("reply", data)])


def failure(error: RequestError) -> Any:
    codes = {InvalidArgument: pb_utils.TritonError.INVALID_ARG, Overloaded: pb_utils.TritonError.UNAVAILABLE}
    code = codes.get(type(error), pb_utils.TritonError.INTERNAL)
    return pb_utils.InferenceResponse([], error=pb_utils.TritonError(str(error), code))


def failure_reply(error: RequestError) -> Any:
    """A failure in the form that `wire.read_reply` raises again."""
    return reply(wire.encode(Failure.of(error)))


def sender_of(request: Any) -> Any:
    """The caller must later send the last response through `finish`."""
    calls.gate.note_request(owed=1)
    return request.get_response_sender()


def finish(sender: Any, response: Any, fail: Callable[[RequestError], Any] = failure) -> None:
    """Send a request's last response. Triton allows only one try, so room for a large one is made first."""
    arrays = [tensor.as_numpy() for tensor in response.output_tensors()]
    size = sum(len(array[0]) if array.dtype == object else array.nbytes for array in arrays)
    if size < _LARGE_BYTES:
        _send_last(sender, response)
        return
    with _sending_large:
        _send_last(sender, response if _make_room(size) else fail(store_full()))


def _make_room(size: int) -> bool:
    """Grow this process's shared-memory region, which never shrinks, with a call that Triton then refuses."""
    try:
        calls.call("bagel_no_such_model", pb_utils.Tensor("room", np.zeros(size + _LARGE_BYTES, np.uint8)))
    except RequestError as error:
        return error.reason is not Reason.STORE_FULL
    return True


def _send_last(sender: Any, response: Any) -> None:
    try:
        sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    except pb_utils.TritonModelException as error:
        _log.error("a last response could not be sent: %s", error)
        if calls.named(error).reason is Reason.STORE_FULL:
            os._exit(1)  # its client would wait for ever, unless a restart closes the connection
    finally:
        calls.gate.note_request(owed=-1)


def caller(model: str) -> Callable[[bytes], bytes]:
    """A function that sends one message to an inner model."""

    def call(message: bytes) -> bytes:
        response = calls.call(model, _bytes_tensor("message", message))
        data: bytes = pb_utils.get_output_tensor_by_name(response, "reply").as_numpy()[0]
        return data

    return call


def ping(model: str, **inputs: bytes) -> None:
    """Raise unless `model` answers."""
    calls.call(model, *(_bytes_tensor(name, value) for name, value in inputs.items()))


def _bytes_tensor(name: str, value: bytes) -> Any:
    return pb_utils.Tensor(name, np.array([value], object))
