"""Triton's gRPC service."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from triton_omni.api.errors import parse_error
from triton_omni.api.request import HEALTH
from triton_omni.api.result import TRAJECTORY_OUTPUTS
from triton_omni.api.tensors import INPUTS, binary_tensor
from triton_omni.client.endpoint import Endpoint, NotLoaded, with_advice
from triton_omni.client.responses import Outputs

CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit the last one's back-off
]


class GrpcTransport:
    """Threads share its one channel. A call that gets no answer raises `ConnectionError`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._metadata = [header for header in self._endpoint.headers.items() if header[0] != "host"]
        self._stubs: dict[int, Any] = {}  # by process, as a channel does not survive a fork

    def stream(
        self, model: str, inputs: dict[str, Any], sources: list[bytes], samples: int
    ) -> Generator[Outputs, None, None]:
        with self._stub(model) as stub:
            request = infer_request(model, inputs, sources)
            if samples > 1:
                request.parameters["n"].int64_param = samples
            responses = stub.ModelStreamInfer(iter([request]), metadata=self._metadata)
            try:
                for response in responses:
                    if is_last(response):
                        with suppress(grpc.RpcError):
                            next(responses, None)
                    yield stream_outputs(response)
            finally:
                responses.cancel()

    def call(self, model: str, message: bytes, timeout_s: float) -> bytes:
        return self.infer(model, {"message": message}, timeout_s)

    def infer(self, model: str, inputs: dict[str, bytes], timeout_s: float) -> bytes:
        """Return the `reply` of a model that answers once."""
        with self._stub(model) as stub:
            request = service_pb2.ModelInferRequest(model_name=model)
            for name, value in inputs.items():
                datatype, length, data = binary_tensor(name, value)
                request.inputs.add(name=name, datatype=datatype, shape=[length])
                request.raw_input_contents.append(data)
            response = stub.ModelInfer(request, timeout=timeout_s, metadata=self._metadata)
        if (reply := InferResult(response).as_numpy("reply")) is None:
            raise ConnectionError("it is not a triton-omni server")
        return bytes(reply[0])

    def check_health(self, model: str, timeout_s: float) -> None:
        self.call(model, HEALTH, timeout_s)

    @contextmanager
    def _stub(self, model: str) -> Iterator[Any]:
        if (stub := self._stubs.get(os.getpid())) is None:
            channel = _open_channel(self._endpoint)
            stub = self._stubs.setdefault(os.getpid(), service_pb2_grpc.GRPCInferenceServiceStub(channel))
        try:
            yield stub
        except grpc.RpcError as error:
            text = " ".join((error.details() or "").split())
            if str(ours := parse_error(text)) == text:
                raise ours from None
            self._stubs.pop(os.getpid(), None)  # it would back off from a server that has come back
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise ConnectionError("it has not answered in time") from None
            if "unknown model" in text:
                causes = "it has another name, does not run that stage, or is stopping"
                raise NotLoaded(f"{model} is not loaded: {causes}") from None
            raise ConnectionError(with_advice(_cause(text), self._endpoint, "grpc")) from None


def _open_channel(endpoint: Endpoint) -> Any:
    host = endpoint.headers.get("host")
    options = [*CHANNEL_OPTIONS, ("grpc.default_authority", host)] if host else CHANNEL_OPTIONS
    if not endpoint.has_tls:
        return grpc.insecure_channel(endpoint.address, options)
    roots = endpoint.authorities.encode() if endpoint.authorities else None
    return grpc.secure_channel(endpoint.address, grpc.ssl_channel_credentials(roots), options)


def _cause(text: str) -> str:
    """Strip gRPC's codes, and the address that it repeats, from an error's text."""
    _, failed, last = text.partition("; last error: ")
    return f"no connection ({last.split(': ', 2)[-1].removesuffix(': OK')})" if failed else text


def infer_request(model: str, inputs: dict[str, Any], sources: list[bytes]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, value in ({**inputs, "images": sources} if sources else inputs).items():
        datatype = INPUTS[name].datatype if name in INPUTS else "BYTES"
        array = np.array(value if isinstance(value, list) else [value], triton_to_np_dtype(datatype))
        request.inputs.add(name=name, datatype=datatype, shape=array.shape)
        data = serialize_byte_tensor(array).item() if datatype == "BYTES" else array.tobytes()
        request.raw_input_contents.append(data)
    return request


def is_last(response: Any) -> bool:
    """If so, await the stream's end. A cancel that races with it can leave the request in Triton."""
    final = response.infer_response.parameters["triton_final_response"]
    return bool(response.error_message or final.bool_param)


def stream_outputs(response: Any) -> Outputs:
    if response.error_message:
        raise parse_error(" ".join(response.error_message.split()))
    result = InferResult(response.infer_response)
    texts = {name: result.as_numpy(name)[0].decode() for name in ("text_output", "image", "info")}
    return {**texts, **{name: result.as_numpy(name) for name in ("latent", *TRAJECTORY_OUTPUTS)}}
