"""Rollouts and uploads on every route of a server with two DiT replicas."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support import routes
from tests.support.adapters import Trained
from tests.support.rollouts import EDIT_ROLLOUT, ROLLOUT, as_bytes
from tests.support.server import START_S, suspended, wait_until
from tests.support.workload import PICTURE, RED
from triton_omni import Client, InvalidArgument, Pipeline
from triton_omni.api.adapters import WEIGHTS_FILE
from triton_omni.api.result import TRAJECTORY_OUTPUTS

REPLICAS = 'replicas{stage="dit"}'
AS_LISTS = {**ROLLOUT, "cfg_interval": [0.0, 1.0], "sde_window": [0, 2]}


@pytest.fixture(scope="module")
def folders(small_checkpoint, tmp_path_factory):
    return [Trained(small_checkpoint, seed=seed).save(tmp_path_factory.mktemp("lora")) for seed in range(2)]


@pytest.fixture(scope="module")
def alone(small_checkpoint, folders):
    lora = {f"v{index}": str(folder) for index, folder in enumerate(folders)}
    with Pipeline(small_checkpoint, dtype="float32", lora=lora) as pipeline:
        return [outcomes(pipeline, name) for name in lora]


@pytest.fixture(autouse=True)
def nothing_is_left(server):
    yield
    for name in server.client.list_adapters():
        server.client.unload_adapter(name)
    server.wait_until_idle()


def outcomes(bagel, name="policy"):
    """Four pictures at once, so that each replica draws some."""
    results = bagel.generate_many(**EDIT_ROLLOUT, lora=name, n=4)
    return [(result.info["lora"]["digest"], as_bytes(result)) for result in results]


def test_tritons_routes_give_the_trajectory_as_tensors(server, small_pipeline):
    expected = small_pipeline.generate(**ROLLOUT).trajectory
    tensors = routes.grpc_infer(server, AS_LISTS)
    answers = [routes.generate(server, AS_LISTS)[1], routes.infer(server, AS_LISTS)[1]]
    for name, values in expected.outputs.items():
        assert np.array_equal(tensors.as_numpy(name), values)
        assert [np.float32(answer[name]).tobytes() for answer in answers] == [values.tobytes()] * 2
    assert json.loads(answers[0]["info"])["trajectory_shape"] == [3, 12, 64]
    assert [routes.grpc_infer(server, PICTURE).as_numpy(name).size for name in TRAJECTORY_OUTPUTS] == [0] * 3
    assert "only bagel_stream gives several" in routes.generate(server, {**PICTURE, "n": 2})[1]["error"]


def test_infer_gives_it_in_binary(server, small_pipeline):
    inputs = [
        {
            "name": each.name(),
            "datatype": each.datatype(),
            "shape": [*each.shape()],
            "data": np.ravel(value).tolist(),
        }
        for each, value in zip(routes.to_tensors(AS_LISTS), AS_LISTS.values(), strict=True)
    ]
    outputs = [{"name": "trajectory_latents", "parameters": {"binary_data": True}}]
    _, body = routes.post(server.http, "/v2/models/bagel/infer", {"inputs": inputs, "outputs": outputs})
    assert body.endswith(b"}" + small_pipeline.generate(**ROLLOUT).trajectory.latents.tobytes())


def test_a_stream_brings_a_long_trajectory_in_pieces(server, small_pipeline):
    inputs = {
        **ROLLOUT,
        "height": 64,
        "num_inference_steps": 258,
        "cfg_text_scale": 1.0,
        "cfg_interval": None,
    }
    inputs = {name: value for name, value in (inputs | {"sde_window": None}).items() if value is not None}
    with ThreadPoolExecutor() as threads:
        found = [threads.submit(client.generate, **inputs) for client in (server.client, Client(server.http))]
        events = [json.loads(each["info"])["event"] for each in routes.generate_stream(server, inputs)]
        expected = as_bytes(small_pipeline.generate(**inputs))
    assert events[-3:] == ["trajectory", "trajectory", "done"]  # the second has just one update
    assert [as_bytes(each.result()) for each in found] == [expected] * 2


def test_openais_routes_give_each_samples_trajectory_and_list_uploads(server, folders, alone):
    digest = server.client.load_adapter("policy", folders[0])
    assert [each.id for each in server.sdk.models.list()][-1] == "policy"
    (source,), inputs = EDIT_ROLLOUT["images"], {**EDIT_ROLLOUT}
    del inputs["images"]
    body = {"model": "policy", "prompt": inputs.pop("text_input"), "n": 4, **inputs}
    body["images"] = [{"image_url": f"data:image/png;base64,{base64.b64encode(source).decode()}"}]
    found = []
    for each in server.sdk.post("/images/edits", body=body, cast_to=object)["data"]:
        latents, *others = each["trajectory"].values()
        values = [base64.b64decode(latents), *(np.float32(other).tobytes() for other in others)]
        found.append((digest, (base64.b64decode(each["b64_json"]), values)))
    assert found == alone[0]
    server.client.unload_adapter("policy")
    with pytest.raises(openai.NotFoundError):
        server.sdk.models.retrieve("policy")
    for name in "bagel-image", "openai/bagel", "ByteDance-Seed/BAGEL-7B-MoT", "weights":
        with pytest.raises(InvalidArgument, match="an id of the model itself"):
            server.client.load_adapter(name, folders[0])


def test_openais_streams_and_forms_take_a_window(server, small_pipeline):
    inputs = {"seed": 2, "num_inference_steps": 200, "cfg_text_scale": 1, "noise_level": 0.7}
    form = {**inputs, "sde_window": "[1, 198]"}  # so the latents are encoded in two pieces
    (done,) = server.sdk.images.edit(image=RED, prompt="a", stream=True, extra_body=form)
    expected = small_pipeline.generate("a", RED, **inputs, sde_window=(1, 198)).trajectory
    assert base64.b64decode(done.trajectory["latents"]) == expected.latents.tobytes()


def test_a_swap_reaches_every_replica_even_one_that_was_away(server, folders, alone):
    for client, index in (server.client, 0), (Client(server.http), 1):
        assert client.load_adapter("policy", folders[index]) == alone[index][0][0]
        assert outcomes(client) == alone[index]
    with suspended(replica := server.stub("bagel_dit")):
        server.client.load_adapter("policy", folders[0])
    assert outcomes(server.client) == alone[0]
    replica.kill()
    wait_until(lambda: server.metrics()[REPLICAS] == 1)
    server.client.load_adapter("policy", folders[1])
    wait_until(lambda: server.metrics()[REPLICAS] == 2, START_S)
    assert outcomes(server.client) == alone[1]


def test_any_client_can_upload_and_is_told_what_is_wrong(server, folders, alone):
    def call(file=None, **inputs):
        tensors = routes.to_tensors(inputs)
        if file is not None:
            tensor = tritonclient.grpc.InferInput("file", [len(file)], "UINT8")
            tensors.append(tensor.set_data_from_numpy(np.frombuffer(file, np.uint8)))
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            return json.loads(client.infer("bagel_adapters", tensors).as_numpy("reply")[0])

    file, alpha = (folders[0] / WEIGHTS_FILE).read_bytes(), '{"lora_alpha": 8}'
    listing = {"adapters": {"policy": alone[0][0][0]}, "max_adapter_bytes": 1_000_000}
    assert call(action="load", name="policy", file=file, config=alpha) == listing
    for inputs, message in [
        ({"action": "load", "name": "policy"}, "action load takes name and file"),
        ({"action": "unload", "name": "policy", "file": file}, "action unload takes name"),
        ({"action": "replace"}, "must be load, unload or list"),
        ({"action": "load", "name": "policy", "file": bytes(1_000_001)}, "the limit, max_adapter_bytes"),
        ({"action": "load", "name": "policy", "file": str(folders[1]).encode()}, "cannot read the adapter"),
        ({"action": "load", "name": "policy", "file": file, "config": "{"}, "config"),
    ]:
        with pytest.raises(InferenceServerException, match=f"invalid_argument: .*{message}"):
            call(**inputs)
    assert call(action="list") == listing
