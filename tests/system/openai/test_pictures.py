"""The image routes, driven by OpenAI's own package, give the bytes of Triton's route."""

import base64
import io

import numpy as np
import openai
import pytest
from PIL import Image

from tests.support import small
from tests.system.openai.support import PICTURES, QUICK, data_url, files_in


def test_the_model_is_listed(server):
    model, *drawing = server.sdk.models.list()
    assert [each.id for each in drawing] == ["bagel-image", "bagel-interleaved"]
    assert (model.id, model.object, model.max_side, model.demo_notice) == ("bagel", "model", 64, None)
    assert server.sdk.models.retrieve("ByteDance-Seed/BAGEL-7B-MoT").id == "bagel"
    with pytest.raises(openai.NotFoundError, match="gpt-image-1"):
        server.sdk.models.retrieve("gpt-image-1")


@pytest.mark.parametrize("output_format", ["png", "jpeg", "webp"])
def test_a_generation_equals_tritons(server, output_format):
    response = server.sdk.images.generate(
        model="bagel", prompt="a é 🌙", size="48x32", output_format=output_format, extra_body=QUICK
    )
    expected = server.client.generate("a é 🌙", width=48, height=32, output_format=output_format, **QUICK)
    assert files_in(response) == [expected.image_bytes]
    assert (response.size, response.output_format) == ("48x32", output_format)
    assert response.info["request"] == expected.info["request"]


@pytest.mark.parametrize("seed", [2**40, None])
def test_picture_i_uses_seed_plus_i(server, seed):
    response = server.sdk.images.generate(
        prompt="a cat", n=3, size="auto", extra_body={**QUICK, "seed": seed}
    )
    seeds = [(seed or response.info["seed"]) + index for index in range(3)]
    assert [item.info["seed"] for item in response.data] == seeds
    expected = [server.client.generate("a cat", **QUICK | {"seed": seed}).image_bytes for seed in seeds]
    assert files_in(response) == expected
    assert len(set(expected)) == 3


@pytest.mark.parametrize("image", [PICTURES[0], PICTURES], ids=["one source", "two sources"])
def test_an_edit_takes_every_input_through_a_form(server, image):
    inputs = {
        **QUICK,
        "negative_prompt": "blurry é",
        "think": True,
        "max_tokens": 5,
        "temperature": 0.7,
        "cfg_interval": [0.1, 0.9],
        "cfg_img_scale": 1.5,
        "stop_after_transfer": False,
        "return_latent": True,
        "messages": '[{"role": "user", "content": "earlier"}]',
    }
    response = server.sdk.images.edit(image=image, prompt="make it 🌙", stream=False, extra_body=inputs)
    expected = server.client.generate("make it 🌙", image, **inputs)
    assert files_in(response) == [expected.image_bytes]
    assert response.info["request"] == expected.info["request"]
    assert response.data[0].reasoning_content == expected.text
    assert response.data[0].latent == expected.latent.tolist()


def test_an_edit_accepts_nested_metadata_and_a_turn_without_content(server):
    inputs = {**QUICK, "messages": '[{"role": "assistant", "content": null}]'}
    extra = {**inputs, "metadata": {"team": "ours"}}
    response = server.sdk.images.edit(image=PICTURES[0], prompt="bluer", extra_body=extra)
    assert files_in(response) == [server.client.generate("bluer", PICTURES[0], **inputs).image_bytes]


def test_an_edit_may_be_json(server):
    body = {"prompt": "bluer", "images": [{"image_url": data_url(PICTURES[1])}], **QUICK}
    response = server.sdk.post("/images/edits", body=body, cast_to=openai.types.ImagesResponse)
    assert files_in(response) == [server.client.generate("bluer", PICTURES[1], **QUICK).image_bytes]


def test_a_mask_keeps_the_rest_of_the_picture(server):
    source = np.array(Image.open(io.BytesIO(PICTURES[0])))
    alpha = np.full(source.shape[:2], 255, np.uint8)
    alpha[:16, :16] = 0
    mask = small.as_file(Image.fromarray(np.dstack([source, alpha])))
    (file,) = files_in(server.sdk.images.edit(image=PICTURES[0], mask=mask, prompt="bluer", extra_body=QUICK))
    changed = (np.array(Image.open(io.BytesIO(file))) != source).any(axis=2)
    assert (changed[alpha == 0].mean() > 0.9, changed[alpha > 0].any()) == (True, False)


def test_openais_size_is_the_files_and_usage_counts_what_was_drawn(server):
    (done,) = server.sdk.images.generate(
        prompt="a cat", size="1536x1024", output_format="jpeg", stream=True, extra_body=QUICK
    )
    assert (done.size, Image.open(io.BytesIO(base64.b64decode(done.b64_json))).size) == (
        "1536x1024",
        (1536, 1024),
    )
    assert (done.info["drawn"], done.usage.output_tokens) == ({"width": 64, "height": 48}, 4 * 3)


def test_compression_changes_a_jpeg(server):
    low, high = (
        server.sdk.images.generate(
            prompt="a cat", output_format="jpeg", output_compression=x, extra_body=QUICK
        )
        for x in (1, 100)
    )
    assert 2 * len(low.data[0].b64_json) < len(high.data[0].b64_json)
    assert low.info["ignored"] == []


def test_info_replays_a_request(server):
    first = server.sdk.images.generate(prompt="a cat", extra_body={"num_inference_steps": 3})
    again = server.sdk.images.generate(prompt="a cat", extra_body=first.info["request"])
    assert files_in(again) == files_in(first)


def test_harmless_fields_and_vllm_omnis_nesting_are_accepted(server):
    response = server.sdk.images.generate(
        prompt="a cat",
        user="ada",
        quality="auto",
        background="opaque",
        moderation="low",
        response_format="b64_json",
        style=None,
        extra_body={**QUICK, "extra_params": {"cfg_text_scale": 2.5}},
    )
    assert files_in(response) == [server.client.generate("a cat", cfg_text_scale=2.5, **QUICK).image_bytes]


@pytest.mark.parametrize("seed", [11, None])
def test_a_source_is_cached_only_under_a_seed_that_the_client_chose(server, seed):
    inputs = {**QUICK, "seed": seed, "cache_salt": f"seed {seed}"}
    info = server.sdk.images.edit(image=PICTURES[0], prompt="bluer", extra_body=inputs).info
    again = server.client.generate("bluer", PICTURES[0], **inputs | {"seed": info["seed"]}).info
    assert [span["cached"] for span in again["spans"] if span["kind"] == "vae"] == [seed is not None]


@pytest.mark.parametrize(
    "scope", [{}, {"user": {}}, {"user": 7}, {"safety_identifier": "a"}, {"prompt_cache_key": "a"}]
)
def test_a_prompt_is_cached_only_for_a_caller_who_is_named(server, scope):
    prompt = f"a secret of {scope}"
    drawn = [server.sdk.images.generate(prompt=prompt, extra_body=QUICK | scope) for _ in range(2)]
    assert [each.info["cached_tokens"] > 0 for each in drawn] == [False, any(scope.values())]
    stranger = server.sdk.images.generate(prompt=prompt, extra_body=QUICK | {"user": "a stranger"})
    assert stranger.info["cached_tokens"] == 0
