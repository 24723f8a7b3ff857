"""Calls to a stage's model over Triton's gRPC."""

import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from triton_omni.client.over_grpc import to_tensors
from triton_omni.errors import parse_error

_TIMEOUT_S = 8  # above the store's patience, so that a stage can say that it has none
_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit the last one's back-off
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 64 << 20),
]


class Channel:
    """One connection. Make a new one after a `ConnectionError`."""

    def __init__(self, address: str, stage: str) -> None:
        self._client, self._stage = triton.InferenceServerClient(address, channel_args=_OPTIONS), stage

    def __call__(self, message: bytes) -> bytes:
        """Raise the stage's own `RequestError`, or a `ConnectionError` if it did not answer."""
        try:
            inputs = to_tensors({"message": message})
            result = self._client.infer(f"bagel_{self._stage}", inputs, client_timeout=_TIMEOUT_S)
        except InferenceServerException as error:
            raise self._translated(error) from None
        except ValueError:  # gRPC's word for a channel that another thread has closed
            raise ConnectionError("the connection was closed") from None
        if (reply := result.as_numpy("reply")) is None:
            raise ConnectionError("it is not a triton-omni server")
        return bytes(reply[0])

    def close(self) -> None:
        self._client.close()

    def _translated(self, error: InferenceServerException) -> Exception:
        text = " ".join(error.message().split())
        if str(ours := parse_error(text)) == text:
            return ours
        if error.status() == "StatusCode.DEADLINE_EXCEEDED":
            return ConnectionError(f"it has not answered for {_TIMEOUT_S} s")
        if "unknown model" in text:
            return ConnectionError(f"it does not run the {self._stage} stage, or is stopping")
        return ConnectionError(f"no connection ({text.rpartition(': ')[2]})")
