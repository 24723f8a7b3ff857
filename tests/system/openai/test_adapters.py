"""A trainer's file, a base and adapters, through a real server: every way in gives `Pipeline`'s bytes."""

import base64
import json
import shutil
from functools import partial

import openai
import pytest

from tests.support import routes
from tests.support.adapters import BOTH_EXPERTS, Trained
from tests.support.server import run_command
from tests.support.workload import EDIT, PICTURE, RED
from tests.system.openai.support import OpenAIServer, file_in, files_in
from triton_omni import Pipeline

INK = {"lora": "ink", "lora_scale": 0.8}  # which FP32 cannot hold


@pytest.fixture(scope="module")
def settings(small_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fine-tune") / "résumé 模型"
    folder.mkdir()
    merged = Trained(small_checkpoint, targets=BOTH_EXPERTS).save(folder / "merged")
    return {
        "model": shutil.copy(small_checkpoint / "ema.safetensors", folder / "model.safetensors"),
        "base_model": str(small_checkpoint),
        "merge_lora": str(merged),
        "lora": f"ink={Trained(small_checkpoint, seed=1).save(folder / 'ink')}",
        "dtype": "float32",
    }


def as_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


@pytest.fixture(scope="module")
def tuned(settings):
    with OpenAIServer(*as_flags(settings)) as server:
        yield server


@pytest.fixture(scope="module")
def expected(settings):
    requests = {
        "plain": PICTURE,
        "whole": PICTURE | {"lora": "ink"},
        "weaker": PICTURE | INK,
        "edit": EDIT | INK,
    }
    with Pipeline(**settings) as pipeline:
        files = {name: pipeline.generate(**inputs).image_bytes for name, inputs in requests.items()}
    assert len(set(files.values())) == len(files)
    return files


def test_tritons_routes(tuned, expected):
    inputs = PICTURE | INK
    answers = [
        routes.generate(tuned, inputs)[1],
        routes.infer(tuned, inputs)[1],
        routes.generate_stream(tuned, inputs)[-1],
    ]
    assert [base64.b64decode(answer["image"]) for answer in answers] == [expected["weaker"]] * 3
    assert json.loads(answers[0]["info"])["lora"]["name"] == "ink"
    assert tuned.client.generate(**EDIT, **INK).image_bytes == expected["edit"]
    assert tuned.client.generate(**PICTURE).image_bytes == expected["plain"]
    assert tuned.log.count("adapter ink from") == tuned.log.count("tokenizer.json from") == 1


def test_openais_routes(tuned, expected):
    assert [(each.id, each.parent) for each in tuned.sdk.models.list()][-1] == ("ink", "bagel")
    quick = {"seed": PICTURE["seed"], "num_inference_steps": 3}

    def draw(model="bagel", **extra):
        return files_in(
            tuned.sdk.images.generate(model=model, prompt="a cat", size="16x16", extra_body=quick | extra)
        )

    as_vllm_omni = {"name": "ink", "scale": 0.8, "local_path": "/no/such/folder"}
    assert draw("ink") == [expected["whole"]]
    assert draw(**INK) == draw(lora=as_vllm_omni) == [expected["weaker"]]
    assert draw() == [expected["plain"]]
    form = {**quick, "seed": EDIT["seed"], "lora": json.dumps(as_vllm_omni)}
    edited = tuned.sdk.images.edit(image=RED, prompt=EDIT["text_input"], extra_body=form)
    assert files_in(edited) == [expected["edit"]]
    chat = tuned.chat("a cat", **quick, modalities=["image"], width=16, height=16, lora=as_vllm_omni)
    assert file_in(chat.choices[0].message.content) == expected["weaker"]


def test_a_mistyped_adapter_is_not_found_on_any_route(tuned, settings):
    sdk, turns = tuned.sdk, [{"role": "user", "content": "a cat"}]
    posts = [
        partial(sdk.images.generate, prompt="a cat"),
        partial(sdk.images.edit, prompt="a cat", image=RED),
        partial(sdk.chat.completions.create, messages=turns),
    ]
    calls = [partial(post, stream=stream) for post in posts for stream in (False, True)]
    for call in (sdk.models.retrieve, *calls):
        with pytest.raises(
            openai.NotFoundError, match="this server has bagel, bagel-image, bagel-interleaved, ink"
        ) as refusal:
            call(model="bagel-ink")
        assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")
    assert sdk.models.retrieve(str(settings["model"])).id == "bagel"


def test_a_request_cannot_name_a_path(tuned, settings):
    path = settings["lora"].partition("=")[2]
    for lora in {"path": path}, {"name": "other", "path": path}, path:
        with pytest.raises(openai.BadRequestError) as refusal:
            tuned.sdk.images.generate(prompt="a cat", extra_body={"lora": lora})
        assert refusal.value.param in ("lora", "lora.name")


def test_generate_picks_a_servers_adapter_or_loads_its_own(tuned, settings, expected, tmp_path):
    flags = as_flags({name: value for name, value in PICTURE.items() if name != "text_input"})
    for index, server in enumerate([["--url", tuned.grpc, "--lora=ink"], as_flags(settings)]):
        done = run_command("generate", "a cat", *flags, *server, "-o", tmp_path / f"{index}.png")
        assert done.returncode == 0, done.stderr
        assert (tmp_path / f"{index}.png").read_bytes() == expected["whole"]
