"""Triton's gRPC service."""

import json
import queue
from collections.abc import Generator
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from triton_omni.errors import Overloaded, parse_error
from triton_omni.serving.wire import HEALTH


class GrpcTransport:
    def __init__(self, address: str) -> None:
        self._address = address

    def stream(self, inputs: dict[str, Any], sources: list[bytes]) -> Generator[dict[str, Any], None, None]:
        tensors = to_tensors({**inputs, "images": sources} if sources else inputs)
        responses: queue.SimpleQueue[tuple[Any, InferenceServerException | None]] = queue.SimpleQueue()
        with triton.InferenceServerClient(self._address) as client:
            client.start_stream(lambda result, error: responses.put((result, error)))
            ended = False
            try:
                client.async_stream_infer("bagel_stream", tensors)
                while True:
                    result, error = responses.get()
                    if error:
                        ended = True
                        raise error
                    texts = {
                        name: result.as_numpy(name)[0].decode() for name in ("text_output", "image", "info")
                    }
                    ended = json.loads(texts["info"])["event"] == "done"
                    yield {**texts, "latent": result.as_numpy("latent")}
            except InferenceServerException as error:
                raise self._translated(error) from None
            finally:
                # A cancel that races with the last response can leave the request open in Triton for good.
                client.stop_stream(cancel_requests=not ended)

    def check_health(self, timeout_s: float) -> None:
        with triton.InferenceServerClient(self._address) as client:
            try:
                client.infer("bagel_coordinator", to_tensors({"message": HEALTH}), client_timeout=timeout_s)
            except InferenceServerException as error:
                raise self._translated(error) from None

    def _translated(self, error: InferenceServerException) -> Exception:
        message = " ".join(error.message().split())
        if error.status() in (None, "StatusCode.INTERNAL") or message.startswith(Overloaded.code):
            return parse_error(message)
        return ConnectionError(f"no answer from a triton-omni server at {self._address}: {message}")


def to_tensors(inputs: dict[str, Any]) -> list[triton.InferInput]:
    arrays = {name: _to_array(name, value) for name, value in inputs.items()}
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def _to_array(name: str, value: Any) -> NDArray[Any]:
    items = value if isinstance(value, list) else [value]
    if isinstance(items[0], str | bytes):
        return np.array([item.encode() if isinstance(item, str) else item for item in items], object)
    types = {bool: np.bool_, int: np.int64 if name == "seed" else np.int32, float: np.float32}
    return np.array(items, types[type(items[0])])
