"""Every way in gives the same answer."""

import base64
import json

import pytest

from tests.support import routes, small
from tests.support.server import run_command
from tests.support.workload import CHAT, INTERLEAVED
from triton_omni import Client
from triton_omni.api.result import content_part

EDIT = {
    "text_input": "make it é 🌙",
    "images": [small.as_file(small.noise_image())],
    "negative_prompt": "blurry",
    "think": True,
    "max_tokens": 9,
    "temperature": 0.7,
    "top_p": 0.9,
    "seed": 2**40 + 1,
    "num_inference_steps": 5,
    "timestep_shift": 2.7,
    "cfg_text_scale": 3.3,
    "cfg_interval": [0.1, 0.95],
}


@pytest.fixture(scope="module")
def expected(small_pipeline):
    return small_pipeline.generate(**EDIT, return_latent=True)


def test_the_unary_routes_give_the_pipelines_bytes(small_server, expected):
    over_grpc = routes.grpc_infer(small_server, EDIT)
    answers = [
        routes.infer(small_server, EDIT)[1],
        routes.generate(small_server, EDIT)[1],
        {name: over_grpc.as_numpy(name)[0].decode() for name in ("image", "text_output")},
    ]
    for answer in answers:
        assert base64.b64decode(answer["image"]) == expected.image_bytes
        assert answer["text_output"] == expected.text
    assert over_grpc.as_numpy("latent").shape == (0, 64)


@pytest.mark.parametrize("port", ["http", "grpc"])
def test_the_client_streams_the_pipelines_bytes_from_either_port(small_server, expected, port):
    updates = []
    result = Client(getattr(small_server, port)).generate(
        **EDIT, return_latent=True, on_update=updates.append
    )
    assert result.image_bytes == expected.image_bytes
    assert result.text == "".join(update.text for update in updates) == expected.text
    assert result.latent.tolist() == expected.latent.tolist()
    assert result.info.keys() == expected.info.keys()


def test_a_stream_is_queued_then_text_then_steps_then_done(small_server, expected):
    responses = routes.generate_stream(small_server, EDIT)
    infos = [json.loads(response["info"]) for response in responses]
    events = [info["event"] for info in infos]
    assert list(dict.fromkeys(events)) == ["queued", "text", "step", "done"]
    assert [(i["step"], i["steps"]) for i in infos if i["event"] == "step"] == [
        (1, 4),
        (2, 4),
        (3, 4),
        (4, 4),
    ]
    assert "".join(response["text_output"] for response in responses) == expected.text
    assert [base64.b64decode(r["image"]) for r in responses if r["image"]] == [expected.image_bytes]


def test_info_replays_a_request_whose_seed_was_random(small_server):
    _, first = routes.generate(small_server, {"text_input": "a cat", "num_inference_steps": 3})
    info = json.loads(first["info"])
    assert 0 <= info["seed"] < 2**32
    assert routes.generate(small_server, info["request"])[1]["image"] == first["image"]
    assert (
        routes.generate(small_server, {**info["request"], "seed": info["seed"] + 1})[1]["image"]
        != first["image"]
    )


def test_info_has_the_documented_fields_and_the_clients_id(small_server):
    _, answer = routes.infer(small_server, EDIT, id="order-17")
    info = json.loads(answer["info"])
    assert info["request_id"] == "order-17"
    assert info["fingerprint"].keys() == {"version", "weights", "dtype", "engine", "kernels"}
    assert info["branches"].keys() == {"gen", "cfg_text", "cfg_img"}
    assert info["usage"]["completion_tokens"] == 9
    assert info["finish_reason"] == "length"
    phases = {"read", "prefill", "decode", "transfer", "denoise", "vae", "total"}
    assert info["timings_ms"].keys() == {*phases, "queue", "preview"}
    assert all(info["timings_ms"][phase] > 0 for phase in phases)


def test_a_photograph_sent_with_curls_default_content_type_crashes_nothing(small_server):
    photograph = small.as_file(small.noise_image(size=(1600, 1200)), compress_level=0)
    body, form = routes.as_json(EDIT | {"images": [photograph]}), "application/x-www-form-urlencoded"
    assert routes.post(small_server.http, "/v2/models/bagel/generate", body, {"Content-Type": form})[0] == 200


@pytest.mark.parametrize("port", ["http", "grpc"])
def test_health_passes_on_either_port(small_server, port):
    assert run_command("health", "--url", getattr(small_server, port)).returncode == 0


def test_the_parts_of_an_interleaved_answer_can_be_sent_back(small_server, small_pipeline):
    expected, (_, answer) = small_pipeline.generate(**INTERLEAVED), routes.generate(small_server, INTERLEAVED)
    assert json.loads(answer["parts"]) == [content_part(part, "png") for part in expected.contents]
    assert (answer["text_output"], base64.b64decode(answer["image"])) == (expected.text, expected.files[-1])
    messages = f'[{{"role": "assistant", "content": {answer["parts"]}}}]'
    _, following = routes.generate(small_server, {**CHAT, "messages": messages})
    assert [span["kind"] for span in json.loads(following["info"])["spans"]] == ["text", "vit"] * 3 + ["text"]
    assert following["parts"] == ""
