"""Other servers' spellings, and the inputs that they become."""

import asyncio
import json

import pytest
from starlette.requests import Request

from triton_omni.api.conversation import ImagePart, MaskPart
from triton_omni.api.errors import SetupError
from triton_omni.serving.openai.http.body import read_fields
from triton_omni.serving.openai.routes import chat, pictures
from triton_omni.serving.openai.wire.dialogue import guess_modality
from triton_omni.serving.openai.wire.errors import ApiError
from triton_omni.serving.openai.wire.models import find_model, listed_models
from triton_omni.settings import Settings

SETTINGS = Settings(lora=("ink=/adapters/a=b", "Bagel-Anime=owner/name", "7=seven"), served_model_name="ours")
USER = [{"role": "user", "content": "a cat"}]


def drawing(**fields):
    return pictures.read({"prompt": "a cat", **fields}, SETTINGS, edit=False)


def chatting(**fields):
    return chat.read({"messages": USER, **fields}, SETTINGS).call


def in_a_form(**fields):
    texts = {name: json.dumps(x) if isinstance(x, dict | list) else str(x) for name, x in fields.items()}
    parts = [f'--x\r\nContent-Disposition: form-data; name="{k}"\r\n\r\n{v}\r\n' for k, v in texts.items()]

    async def receive():
        return {"type": "http.request", "body": "".join([*parts, "--x--\r\n"]).encode()}

    scope = {"type": "http", "headers": [(b"content-type", b"multipart/form-data; boundary=x")]}
    return drawing(**asyncio.run(read_fields(Request(scope, receive), SETTINGS)))


every_route = pytest.mark.parametrize("read", [drawing, chatting, in_a_form])


@every_route
@pytest.mark.parametrize(
    ("fields", "inputs", "ignored"),
    [
        ({"lora": "ink"}, {"lora": "ink"}, []),
        ({"lora": "7", "lora_scale": 0.5}, {"lora": "7", "lora_scale": 0.5}, []),
        (
            {"lora": {"adapter": "ink", "lora_scale": 2}, "lora_scale": 2.0},
            {"lora": "ink", "lora_scale": 2},
            [],
        ),
        (
            {"lora": {"local_path": "/elsewhere", "name": "ink", "scale": 0.5, "int_id": None}},
            {"lora": "ink", "lora_scale": 0.5},
            ["lora.local_path"],
        ),
        ({"extra_body": {"lora": {"lora_name": "ink"}}}, {"lora": "ink"}, []),
        ({"model": "ink", "lora": {"scale": 0.5}}, {"lora": "ink", "lora_scale": 0.5}, []),
        ({"model": "openai/Bagel-Anime"}, {"lora": "Bagel-Anime"}, []),
        ({"model": "ours", "lora": {}}, {}, []),
        ({"seed": -1}, {}, []),
        ({"seed": -2}, {"seed": 2**63 - 2}, []),
        ({"seed": -(2**63)}, {"seed": 0}, []),
        ({"top_k": -1, "top_p": 0}, {"top_k": 0, "top_p": 0}, []),
        ({"min_p": 0.5, "repetition_penalty": 1.5}, {"min_p": 0.5, "repetition_penalty": 1.5}, []),
        ({"output_compression": 9}, {"output_compression": 9}, ["output_compression"]),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"think": True}, []),
        ({"chat_template_kwargs": {"enable_thinking": False}, "think": False}, {"think": False}, []),
        ({"max_think_tokens": 9, "do_sample": True}, {"max_tokens": 9, "temperature": 0.3}, []),
        ({"do_sample": True, "text_temperature": 0.7}, {"temperature": 0.7}, []),
        ({"do_sample": True, "temperature": 0.7}, {"temperature": 0.7}, []),
        ({"do_sample": False, "text_temperature": 0.7}, {"temperature": 0}, ["text_temperature"]),
        ({"text_temperature": 0.7}, {}, ["text_temperature"]),
        ({"complexity": "high"}, {}, ["complexity"]),
        (
            {"style": "vivid", "quality": "hd", "vae_use_tiling": False},
            {},
            ["quality", "style", "vae_use_tiling"],
        ),
    ],
    ids=str,
)
def test_fields_become_inputs(read, fields, inputs, ignored):
    call = read(**fields)
    assert call.request.given() == {"text_input": "a cat", "modality": call.request.modality, **inputs}
    assert call.ignored == ignored


@every_route
@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"lora": {"path": "/adapters/a=b"}}, "lora", "opens no path"),
        ({"lora": {"name": "", "local_path": "/elsewhere"}}, "lora", "opens no path"),
        ({"lora": {"name": "ink", "scael": 2}}, "lora", "did you mean scale?"),
        ({"lora": {"name": "ink", "scale": "much"}}, "lora.scale", "number"),
        ({"lora": '{"name": "ink"'}, "lora", "JSON object"),
        ({"lora": [{"name": "ink"}, {"name": "7"}]}, "lora", "JSON object"),
        ({"model": "ink", "lora": "7"}, "lora", "contradicts model"),
        ({"model": "inc"}, "model", "bagel, bagel-image, bagel-interleaved, ours, ink, Bagel-Anime, 7"),
        ({"chat_template_kwargs": {"enable_thinkng": True}}, "chat_template_kwargs", "enable_thinking?"),
        ({"chat_template_kwargs": {"enable_thinking": True}, "think": False}, "think", "contradicts"),
        ({"do_sample": "perhaps"}, "do_sample", "true or false"),
        ({"do_sample": False, "temperature": 1}, "temperature", "contradicts do_sample"),
        ({"num_outputs_per_prompt": 11}, "num_outputs_per_prompt", "from 1"),
        ({"mask_image": "AAAA"}, "mask_image", "transparent, not white"),
        ({"vae_use_tilling": True}, "vae_use_tilling", "not a known field"),
    ],
    ids=str,
)
def test_refusals(read, fields, param, words):
    with pytest.raises(ApiError) as caught:
        read(**fields)
    assert caught.value.body["error"]["param"] == param
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("model", "modality"),
    [("ours", "text"), ("bagel-image", "image"), ("openai/bagel-image", "image"), ("ink", "image")],
)
def test_the_model_decides_what_a_chat_answers_with(model, modality):
    assert chatting(model=model).request.modality == modality


@pytest.mark.parametrize(
    ("choice", "forced"),
    [
        ({"tool_choice": "auto"}, False),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}}, False),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required"}}}, True),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, True),
        ({"function_call": {"name": "f"}}, True),
    ],
)
def test_only_a_forced_call_is_refused(choice, forced):
    offered = {"tools": [{"type": "function", "function": {"name": "f"}}], "functions": [{"name": "f"}]}
    if forced:
        with pytest.raises(ApiError, match="calls no tools"):
            chatting(**offered, **choice)
    else:
        assert chatting(**offered, **choice).ignored == ["functions", "tools"]


@every_route
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "Bagel-Anmie",
        "bagel-anime",
        "bagel-imgae",
        "BAGEL",
        "other/ink",
        "openai/openai/bagel",
        "someone/BAGEL-7B-MoT",
    ],
)
def test_a_name_that_is_only_alike_is_refused_with_the_ids(read, stream, name):
    with pytest.raises(ApiError) as caught:
        read(model=name, stream=stream)
    listed = "bagel, bagel-image, bagel-interleaved, ours, ink, Bagel-Anime, 7"
    assert caught.value.body["error"] == {
        "message": f"model is '{name}': this server has {listed}",
        "type": "invalid_request_error",
        "param": "model",
        "code": "model_not_found",
    }


SNAPSHOT = "/cache/hub/models--my-lab--bagel-v2.1/snapshots/5019f57d"


@pytest.mark.parametrize(
    ("model", "own", "others"),
    [
        (None, [], ["", "None"]),
        (SNAPSHOT, ["my-lab/bagel-v2.1", SNAPSHOT], ["my-lab/bagel-v2", "their-lab/bagel-v2.1"]),
        (
            f"{SNAPSHOT}/bf16.safetensors",
            ["my-lab/bagel-v2.1/bf16.safetensors"],
            ["my-lab/bagel-v2.1/ema.safetensors"],
        ),
        (
            "/models/bagel-tuned",
            ["/models/bagel-tuned", "models/bagel-tuned", "./bagel-tuned/", "bagel-tuned"],
            ["/old/bagel-tuned", "/bagel-tuned", "tuned", "models", "", "/", "./"],
        ),
        (
            "/bagel-base/tuned.safetensors",
            ["/bagel-base/tuned.safetensors", "tuned.safetensors"],
            ["bagel-base", "/bagel-base/ema.safetensors"],
        ),
    ],
)
def test_the_checkpoints_own_name_means_bagel(model, own, others):
    settings = Settings(model=model)
    for prefix in ("", "openai/"):
        for name in (*own, "ByteDance-Seed/BAGEL-7B-MoT"):
            assert find_model(prefix + name, settings).id == "bagel"
        for name in others:
            with pytest.raises(ApiError, match=r"this server has bagel, bagel-image, bagel-interleaved$"):
                find_model(prefix + name, settings)


def test_a_listed_id_goes_before_any_other_reading():
    settings = Settings(model="/models/ink", served_model_name="Studio/ink", lora=("ink=a", "openai/ink=b"))
    names = ("ink", "openai/ink", "openai/Studio/ink")
    assert [find_model(name, settings).id for name in names] == ["ink", "openai/ink", "Studio/ink"]


@pytest.mark.parametrize(
    ("prefer", "minimal"),
    [("", False), ("return=representation", False), ('wait=10, Return = "minimal"; a=b', True)],
)
def test_a_preference_is_found_among_others(prefer, minimal):
    assert chat.read({"messages": USER}, SETTINGS, prefer).minimal is minimal


@pytest.mark.parametrize(
    ("fields", "modality"),
    [
        ({}, "text"),
        ({"modalities": 7, "model": ["bagel-image"], "extra_body": 7}, "text"),
        ({"modalities": ["audio", "image"], "model": "another"}, "image"),
        ({"extra_body": {"modality": "image"}}, "image"),
        ({"model": "ink"}, "image"),
        ({"model": "bagel-image", "extra_body": 7}, "image"),
        ({"model": "bagel-interleaved", "modalities": ["image"]}, "interleaved"),
    ],
)
def test_what_a_refused_chat_asked_for(fields, modality):
    assert guess_modality(fields, SETTINGS) == modality


def test_a_model_id_chooses_the_benchmarks_recipe():
    assert chatting().request.recipe == "demo"
    request = chatting(model="bagel-benchmark").request
    assert (request.recipe, request.modality) == ("benchmark", "text")
    with pytest.raises(ApiError, match="contradicts model"):
        chatting(model="bagel-benchmark", recipe="demo")


@pytest.mark.parametrize("mask", ["BBBB", b"BBBB", {"image_url": "BBBB"}])
def test_a_mask_follows_the_pictures_of_the_history_and_of_the_last_turn(mask):
    turn = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "AAAA"}}]}
    earlier, last = ImagePart("messages[0].content[0]", b"AAAA", history=True), MaskPart("mask", b"BBBB")
    edit = drawing(messages=[turn], url="AAAA", mask=mask)
    assert edit.parts == (earlier, ImagePart("url", b"AAAA"), last)
    edit = chatting(model="bagel-image", messages=[turn, turn], mask=mask)
    assert edit.parts == (earlier, ImagePart("messages[1].content[0]", b"AAAA"), last)


def test_compression_counts_only_for_a_picture_that_has_a_quality():
    asked = {"output_format": "jpeg", "output_compression": 9}
    assert (drawing(**asked).ignored, chatting(**asked).ignored) == ([], ["output_compression"])


def test_chat_does_not_suggest_the_input_that_messages_gives():
    with pytest.raises(ApiError, match=r"'prompt' is not a known field$"):
        chatting(prompt="a cat")


@pytest.mark.parametrize("name", ["bagel", "bagel-image", "ours"])
def test_an_adapter_may_not_hide_the_model(name):
    with pytest.raises(SetupError, match=f"'{name}', which is an id of the model"):
        listed_models(Settings(lora=f"{name}=folder", served_model_name="ours"))
