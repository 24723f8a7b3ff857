"""BLS calls to the other models."""

import re
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_omni.api.errors import Reason, RequestError, StageFailed, parse_error
from triton_omni.kv.store import store_full
from triton_omni.serving.triton.backend.call_gate import CallGate

gate = CallGate()  # each model has its own process


def call(model: str, *inputs: Any) -> Any:
    gate.check()
    return _call(model, inputs)


def is_ready(model: str) -> bool:
    """See how a call without inputs is refused, as an error in `is_model_ready` corrupts Triton's memory."""
    try:
        _call(model, ())
    except RequestError as error:
        return error.reason is not Reason.NOT_LOADED
    return True


def _call(model: str, inputs: tuple[Any, ...]) -> Any:
    request = pb_utils.InferenceRequest(model_name=model, inputs=list(inputs), requested_output_names=[])
    try:
        response = request.exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
    except pb_utils.TritonModelException as error:
        if _says_not_ready(str(error), model):
            raise not_loaded(model) from None
        raise named(error) from None
    return response


def _says_not_ready(message: str, model: str) -> bool:
    """Some newer cores fail the readiness check of a model that is not loaded, in words of their own."""
    unknown = rf"Request for unknown model: '([^']*::)?{re.escape(model)}' [\w ]+$"  # :: follows a namespace
    not_ready = f"Model '{model}' is not ready.", "Server not ready"
    return message.endswith(not_ready) or re.search(unknown, message) is not None


def not_loaded(model: str) -> StageFailed:
    return StageFailed(f"the model {model} is not loaded", Reason.NOT_LOADED)


def named(error: Exception) -> RequestError:
    """Recover our error from an exception's text, because Triton's exceptions lose the error code."""
    return store_full() if "shared memory pool" in str(error) else parse_error(str(error))
