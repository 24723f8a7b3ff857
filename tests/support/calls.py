"""One request on any of Triton's four routes, running in the background so that a test can act meanwhile."""

import base64
import contextlib
import http.client
import json
import queue
import re
import socket
import threading
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support import routes
from tests.support.server import wait_until
from triton_omni.api.errors import Cancelled, RequestError, parse_error
from triton_omni.api.result import TRAJECTORY_OUTPUTS

STREAMS = ("sse", "grpc_stream")
ROUTES = ("http", "grpc", *STREAMS)

_CODES = "|".join(kind.code for kind in RequestError.__subclasses__())
_OUTPUTS = ("text_output", "image", "info")


class Bytes(NamedTuple):
    """All of an answer that must never change."""

    text: str
    file: bytes
    latent: bytes
    trajectory: bytes = b""  # the latents, the times and the log-probabilities

    @classmethod
    def of(cls, result):
        trajectory = b"".join(values.tobytes() for values in result.trajectory or ())
        return cls(result.text, result.image_bytes, result.latent.tobytes(), trajectory)


class TritonsOwnError(Exception):
    """An error whose text has none of our codes."""


class Call:
    def __init__(self, server, route, inputs):
        self.route, self.events, self.info = route, [], None
        self.previews = {}  # the files, by part and step
        self._server, self._inputs = server, {**inputs, "return_latent": True}
        self._outcome, self._cancelled = Future(), False
        self._responses, self._socket = queue.SimpleQueue(), None
        threading.Thread(target=self._run, daemon=True).start()

    def result(self, timeout_s=120):
        """Return its `Bytes`. Raise `RequestError`, `TritonsOwnError` or `ConnectionError`."""
        return self._outcome.result(timeout_s)

    def error(self, timeout_s=120):
        return self._outcome.exception(timeout_s)

    def done(self):
        return self._outcome.done()

    def wait_for(self, event):
        wait_until(lambda: event in self.events or self.done(), 60, f"a {event} event")
        assert event in self.events, self.error()
        return self

    def cancel(self):
        assert self.route in STREAMS
        self._cancelled = True
        self._responses.put((None, Cancelled("by the client")))
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _run(self):
        try:
            self._outcome.set_result(self._collect(getattr(self, f"_{self.route}")()))
        except Exception as error:
            lost = isinstance(error, OSError | http.client.HTTPException | json.JSONDecodeError)
            if isinstance(error, InferenceServerException):
                message = error.message()
                ours = re.search(_CODES, message) or error.status() in (None, "StatusCode.INTERNAL")
                error, lost = _named(message), not ours
            if lost:
                error = Cancelled("by the client") if self._cancelled else ConnectionError(str(error))
            self._outcome.set_exception(error)

    def _collect(self, responses):
        text = file = ""
        trajectory = dict.fromkeys(TRAJECTORY_OUTPUTS, b"")
        with contextlib.closing(responses):
            for response in responses:
                if "error" in response:
                    raise _named(response["error"])
                self.info = json.loads(response["info"])
                self.events.append(self.info.get("event", "done"))
                text += response["text_output"]
                for name in trajectory:
                    trajectory[name] += _floats(response.get(name))
                if self.events[-1] in ("image", "done"):
                    file = response["image"] or file
                if self.events[-1] == "preview":
                    self.previews[self.info["part"], self.info["step"]] = base64.b64decode(response["image"])
                if self.events[-1] == "done":
                    latent = _floats(response["latent"])
                    return Bytes(text, base64.b64decode(file), latent, b"".join(trajectory.values()))
        raise ConnectionError("the stream ended without an answer")

    def _http(self):
        yield routes.generate(self._server, self._inputs)[1]

    def _grpc(self):
        yield _outputs(routes.grpc_infer(self._server, self._inputs))

    def _sse(self):
        body = json.dumps(routes.as_json(self._inputs)).encode()
        with contextlib.closing(http.client.HTTPConnection(self._server.http)) as connection:
            connection.request("POST", "/v2/models/bagel_stream/generate_stream", body)
            self._socket = connection.sock
            if self._cancelled:
                return
            with connection.getresponse() as response:
                yield from (json.loads(line.removeprefix(b"data:")) for line in response if line.strip())

    def _grpc_stream(self):
        # gRPC would share a connection between clients, and with it the back-off after a restart.
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        with tritonclient.grpc.InferenceServerClient(self._server.grpc, channel_args=options) as client:
            client.start_stream(lambda result, error: self._responses.put((result, error)))
            try:
                client.async_stream_infer("bagel_stream", routes.to_tensors(self._inputs))
                while True:
                    result, error = self._responses.get()
                    if error:
                        raise error
                    yield _outputs(result)
            finally:
                client.stop_stream(cancel_requests=True)


def _outputs(result):
    texts = {name: result.as_numpy(name)[0].decode() for name in _OUTPUTS}
    return texts | {name: result.as_numpy(name) for name in ("latent", *TRAJECTORY_OUTPUTS)}


def _floats(values):
    return b"" if values is None else np.array(values, np.float32).tobytes()


def _named(message):
    ours = re.fullmatch(f"(?:in ensemble 'bagel', )?((?:{_CODES}): .*)", message, re.DOTALL)
    return parse_error(ours[1]) if ours else TritonsOwnError(message)
