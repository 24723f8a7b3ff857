"""Faults that users reported of other servers. More of them are in the files on their topics."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.support import footprint, routes, small
from tests.support.calls import ROUTES, Call
from tests.support.workload import CHAT, EDIT, PICTURE, RED, WIDE
from triton_omni.api.errors import InvalidArgument
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import Tokenizer


def test_prompts_that_differ_in_a_letter_give_different_pictures(small_server):
    """https://github.com/vllm-project/vllm-omni/issues/1702"""
    cat, car, again = (
        Call(small_server, "http", {**PICTURE, "text_input": x}).result() for x in ("cat", "car", "cat")
    )
    assert cat.file != car.file
    assert cat == again


def test_an_edit_has_the_size_that_was_asked_for_or_else_its_sources(small_server):
    """https://github.com/vllm-project/vllm-omni/issues/7283"""
    assert small_server.client.generate(**EDIT, width=64, height=48).image.size == (64, 48)
    assert small_server.client.generate(**{**EDIT, "images": [WIDE]}).image.size == (64, 32)


def test_an_edit_never_ignores_its_source(small_server):
    """https://github.com/vllm-project/vllm-omni/pull/2397"""
    sources = [[small.as_file(Image.new("RGB", (64, 64), colour))] for colour in ("red", "blue")]
    files = {
        Call(small_server, "http", {**EDIT, "images": images}).result().file for images in [*sources, []]
    }
    assert len(files) == 3
    for corrupt in (b"not an image", RED[: len(RED) // 2]):
        status, body = routes.infer(small_server, {**EDIT, "images": [corrupt]})
        assert status == 400
        assert "invalid_argument: images[0]" in body["error"]


def test_the_order_of_two_sources_matters(small_server):
    """https://github.com/ByteDance-Seed/Bagel/issues/83"""
    edit = {**EDIT, "width": 32, "height": 32}
    one, other = (
        Call(small_server, "http", {**edit, "images": x}).result() for x in ([RED, WIDE], [WIDE, RED])
    )
    assert one.file != other.file


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_has_one_pair_of_markers_on_every_route(small_server, small_checkpoint, route):
    """https://github.com/vllm-project/vllm-omni/pull/2381"""
    words = len(Tokenizer(Checkpoint(small_checkpoint)).encode("cat"))
    call = Call(small_server, route, {**PICTURE, "text_input": "cat", "negative_prompt": "cat"})
    call.result()
    assert [branch["tokens"] for branch in call.info["branches"].values()] == [words + 2] * 2


def test_memory_does_not_grow_over_a_thousand_calls_of_which_half_fail(small_server):
    """https://github.com/triton-inference-server/server/issues/7481"""

    def error_of(number):
        # Only the coordinator knows that this is not one token, so a stream's failure crosses BLS.
        inputs = (
            {**PICTURE, "kv_transfer_token": "a b"}
            if number % 2
            else {**CHAT, "text_input": "", "max_tokens": 1}
        )
        return type(Call(small_server, ROUTES[number // 2 % 4], inputs).error())

    baseline = footprint.shm_use(small_server)
    with ThreadPoolExecutor(8) as clients:
        errors = list(clients.map(error_of, range(200)))  # these start the threads and fill their arenas
        resident = footprint.resident_bytes(small_server)
        errors += clients.map(error_of, range(200, 1000))
    assert errors == [type(None), InvalidArgument] * 500
    assert footprint.shm_use(small_server) == baseline
    assert footprint.resident_bytes(small_server) - resident <= 8 << 20  # 10 kB a call


def test_eight_think_streams_each_get_their_pieces_in_order_and_one_ending(small_server, small_pipeline):
    """https://github.com/triton-inference-server/server/issues/8917"""
    think = {**PICTURE, "think": True, "max_tokens": 12, "temperature": 1.0, "num_inference_steps": 5}
    requests = [{**think, "seed": seed} for seed in range(8)]
    with ThreadPoolExecutor(8) as clients:
        streams = list(clients.map(lambda inputs: routes.generate_stream(small_server, inputs), requests))
    for inputs, responses in zip(requests, streams, strict=True):
        infos = [json.loads(response["info"]) for response in responses]
        assert "".join(r["text_output"] for r in responses) == small_pipeline.generate(**inputs).text
        assert [info["step"] for info in infos if info["event"] == "step"] == [1, 2, 3, 4]
        assert [info["event"] for info in infos].index("done") == len(infos) - 1
        assert len({info["request_id"] for info in infos}) == 1
