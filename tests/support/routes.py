"""Each of Triton's routes, called as a user's own code would. None of them checks the inputs first."""

import base64
import contextlib
import http.client
import json

import numpy as np
import tritonclient.grpc
from tritonclient.utils import np_to_triton_dtype


def to_tensors(inputs):
    tensors = []
    for name, value in inputs.items():
        items = [
            x.encode() if isinstance(x, str) else x for x in (value if isinstance(value, list) else [value])
        ]
        array = np.array(items, _dtype(name, items))
        tensor = tritonclient.grpc.InferInput(name, [len(items)], np_to_triton_dtype(array.dtype))
        tensors.append(tensor.set_data_from_numpy(array))
    return tensors


def _dtype(name, items):
    kinds = {bool: bool, float: np.float32, int: np.int64 if name == "seed" else np.int32}
    return np.dtype(kinds.get(type(items[0]), object))


def post(address, path, body, headers=None):
    """Return the status and the body."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def as_json(inputs):
    images = [base64.b64encode(x).decode() if isinstance(x, bytes) else x for x in inputs.get("images", [])]
    others = {name: value for name, value in inputs.items() if name != "images"}
    return {**others, "images": images} if images else others


def generate(server, inputs):
    status, body = post(server.http, "/v2/models/bagel/generate", as_json(inputs))
    return status, json.loads(body)


def generate_stream(server, inputs):
    """Return every response, errors too."""
    _, body = post(server.http, "/v2/models/bagel_stream/generate_stream", as_json(inputs))
    return [json.loads(line.removeprefix(b"data: ")) for line in body.splitlines() if line]


def infer(server, inputs, **extra):
    """Return the status, and the outputs by name or the error."""
    tensors = []
    for name, value in as_json(inputs).items():
        data = value if isinstance(value, list) else [value]
        datatype = np_to_triton_dtype(_dtype(name, data))
        tensors.append({"name": name, "shape": [len(data)], "datatype": datatype, "data": data})
    status, body = post(server.http, "/v2/models/bagel/infer", {"inputs": tensors, **extra})
    answer = json.loads(body)
    if status != 200:
        return status, answer
    return status, {
        o["name"]: o["data"][0] if o["datatype"] == "BYTES" else o["data"] for o in answer["outputs"]
    }


def grpc_infer(server, inputs, model="bagel", **options):
    """Return tritonclient's result, or raise its InferenceServerException."""
    tensors = to_tensors({name: value for name, value in inputs.items() if value != []})
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        return client.infer(model, tensors, **{"client_timeout": 120, **options})
