"""The requests that Open WebUI and vLLM-Omni's ComfyUI nodes build, and the real LiteLLM."""

import base64
import http.client
import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import reference
from tests.support.adapters import Trained
from tests.support.hub import stand_in_hub
from tests.support.install import ROOT
from tests.support.open_webui import recipe
from tests.system.openai.support import (
    HUB_ID,
    PICTURES,
    QUICK,
    data_url,
    file_in,
    picture_part,
    routes_alone,
    text_part,
)

CHAT = "/v1/chat/completions"
CAT = {"role": "user", "content": "a cat"}
SHORT = {"max_tokens": 12, "ignore_eos": True}
TOOLS = [
    {"type": "function", "function": {"name": "get_current_timestamp", "parameters": {"type": "object"}}}
]
HINTS = {"guidance_scale": 7.5, "true_cfg_scale": 1.0, "vae_use_slicing": False, "vae_use_tiling": False}
LITELLM = ROOT / ".venv/litellm/bin/python"


def post(server, path, headers=(), **body):
    response, answer = server.call(path, body, **dict(headers))
    assert response.status == 200, answer
    if not body.get("stream"):
        return json.loads(answer)
    return [json.loads(line.removeprefix(b"data: ")) for line in answer.split(b"\n\n")[:-2]]


def words(server, **fields):
    return post(server, CHAT, messages=[CAT], **fields)["choices"][0]["message"]


def test_open_webui_offers_tools_and_gets_an_answer(server):
    body = {"model": "bagel", "messages": [CAT], "tools": TOOLS, "stream_options": {"include_usage": True}}
    *chunks, last = post(server, CHAT, stream=True, **body, **SHORT)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content", "") for delta in deltas) == words(server, **SHORT)["content"]
    assert {key for delta in deltas for key in delta} == {"role", "content"}
    assert chunks[-1]["info"]["ignored"] == ["tools"]
    assert [chunk["usage"] for chunk in chunks] == [None] * len(chunks)
    assert last["usage"]["completion_tokens"] == 12


def test_open_webui_is_sent_a_picture_once_and_as_markdown(server):
    """It shows `images` beside the Markdown, but sends only the Markdown back."""
    headers = json.loads(recipe().get("OPENAI_API_CONFIGS", "{}")).get("0", {}).get("headers", {})
    chunks = post(server, CHAT, headers, model="bagel-image", messages=[CAT], stream=True, **QUICK)
    url = data_url(server.client.generate("a cat", **QUICK).image_bytes)
    assert json.dumps(chunks).count(url) == 1
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == f"![image]({url})"


def test_open_webui_draws_with_its_image_switch(server):
    settings = recipe()
    body = {"model": settings["IMAGE_GENERATION_MODEL"], "size": settings["IMAGE_SIZE"], "n": 1}
    answer = post(
        server, "/v1/images/generations", prompt="a cat", response_format="b64_json", **body, **QUICK
    )
    assert (
        base64.b64decode(answer["data"][0]["b64_json"])
        == server.client.generate("a cat", **QUICK).image_bytes
    )


def test_usage_is_absent_from_a_stream_unless_asked_for(server):
    assert not any("usage" in chunk for chunk in post(server, CHAT, stream=True, messages=[CAT], **SHORT))


def test_comfyui_draws_through_the_image_route(server):
    body = {"model": "bagel", "prompt": "a cat", "size": "32x48", "response_format": "b64_json", "n": 1}
    answer = post(server, "/v1/images/generations", **body, **HINTS, **QUICK, quality="hd", style="vivid")
    expected = server.client.generate("a cat", width=32, height=48, **QUICK)
    assert base64.b64decode(answer["data"][0]["b64_json"]) == expected.image_bytes
    assert answer["info"]["ignored"] == sorted([*HINTS, "quality", "style"])


def test_comfyui_edits_through_chat_under_the_hubs_id(keyless_server):
    server, size = keyless_server, {"width": 32, "height": 48}
    content = [text_part("<|im_start|>bluer<|im_end|>"), picture_part(PICTURES[0])]
    answer = post(
        server,
        CHAT,
        model=HUB_ID,
        messages=[{"role": "user", "content": content}],
        modalities=["image"],
        extra_body={**HINTS, **QUICK, **size, "num_outputs_per_prompt": 2, "lora": None},
    )
    (choice,) = answer["choices"]
    expected = [server.client.generate("bluer", PICTURES[0], **size, **QUICK | {"seed": s}) for s in (7, 8)]
    assert [file_in([part]) for part in choice["message"]["content"]] == [x.image_bytes for x in expected]


def test_comfyui_asks_a_question(server):
    sampling = {"max_tokens": 12, "temperature": 1.0, "top_p": 1.0, "seed": 3}
    extra = {**sampling, "repetition_penalty": 1.0, "mm_processor_kwargs": {"use_audio_in_video": False}}
    answer = words(server, modalities=["text"], extra_body=extra)
    assert answer["content"] == server.client.generate("a cat", modality="text", **sampling).text


def test_served_names_are_listed_and_echoed(keyless_server):
    models = keyless_server.sdk.models
    assert [model.id for model in models.list()] == [
        "bagel",
        "bagel-image",
        "bagel-interleaved",
        HUB_ID,
        "gpt-image-1",
    ]
    assert models.retrieve(HUB_ID).id == HUB_ID
    assert post(keyless_server, CHAT, model="gpt-image-1", messages=[CAT], **SHORT)["model"] == "gpt-image-1"


_FIND_A_DOWNLOADED_MODEL = """
from triton_omni.bagel.files.hub import with_local_paths
from triton_omni.settings import Settings
from triton_omni.serving.openai.wire.models import find_model

print(find_model("my-lab/tuned", with_local_paths(Settings(model="my-lab/tuned"))).id)
"""


def test_a_downloaded_model_keeps_its_hugging_face_id(tmp_path):
    with stand_in_hub("my-lab/tuned", reference.CHECKPOINT, tmp_path) as (environment, _):
        command = [sys.executable, "-c", _FIND_A_DOWNLOADED_MODEL]
        assert subprocess.check_output(command, env=environment, text=True, timeout=120) == "bagel\n"


def test_adapters_are_listed_with_a_parent_and_without_their_paths(small_checkpoint, tmp_path):
    folder = Trained(small_checkpoint).save(tmp_path / "private")
    with (
        routes_alone(model=str(small_checkpoint), lora=f"ink={folder}") as (port, _),
        closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection,
    ):
        connection.request("GET", "/v1/models")
        listing = connection.getresponse().read()
    parents = {model["id"]: model["parent"] for model in json.loads(listing)["data"]}
    assert parents == {"bagel": None, "bagel-image": None, "bagel-interleaved": None, "ink": "bagel"}
    assert b"private" not in listing


def test_sampling_as_other_servers_spell_it(server):
    hot = {**SHORT, "temperature": 50, "seed": 1}
    greedy, sampled = words(server, **SHORT), words(server, **hot)
    assert words(server, **hot, top_p=0) == words(server, **hot, top_k=1) == greedy != sampled
    assert words(server, **hot, top_k=3) not in (greedy, sampled)
    assert words(server, **hot, top_k=-1) == sampled
    theirs = {"max_think_tokens": 12, "do_sample": True, "text_temperature": 50}
    assert words(server, **theirs, ignore_eos=True, seed=1) == sampled


def test_negative_seeds(server):
    first, second, wrapped = (
        post(server, CHAT, messages=[CAT], max_tokens=1, seed=seed)["info"]["seed"] for seed in (-1, -1, -5)
    )
    assert first != second
    assert wrapped == 2**63 - 5


@pytest.mark.parametrize("think", [False, True])
def test_enable_thinking_is_think(server, think):
    answer = post(server, CHAT, messages=[CAT], chat_template_kwargs={"enable_thinking": think}, **SHORT)
    assert answer["info"]["request"]["think"] is think
    assert answer["choices"][0]["message"] == words(server, think=think, **SHORT)


def test_a_refusal_and_a_turn_without_content_are_history(server):
    def answer(*turns):
        return server.chat("why?", [{"role": "assistant", **turn} for turn in turns], **SHORT)

    theirs = answer({"content": [{"type": "refusal", "refusal": "No."}]}, {})
    plain = answer({"content": "No."}, {"content": ""})
    assert (theirs.choices[0].message, theirs.usage) == (plain.choices[0].message, plain.usage)


def picture_and_edit(server):
    first = server.client.generate("a cat", **QUICK).image_bytes
    earlier = json.dumps([CAT, {"role": "assistant", "content": [picture_part(first)]}])
    return first, server.client.generate("bluer", messages=earlier, **QUICK).image_bytes


def test_bagel_image_answers_in_markdown_which_reads_as_a_picture(server):
    first, second = picture_and_edit(server)
    markdown = f"![image]({data_url(first)})"
    picture = {"content": markdown, "images": [{**picture_part(first), "index": 0}]}
    assert words(server, model="bagel-image", **QUICK) == {"role": "assistant", **picture}
    chunks = post(server, CHAT, model="bagel-image", messages=[CAT], stream=True, tools=TOOLS, **QUICK)
    assert [chunk["choices"][0]["delta"] for chunk in chunks if chunk["modality"] == "image"] == [picture]

    turns = [CAT, {"role": "assistant", "content": markdown}, {"role": "user", "content": "bluer"}]
    edited = post(server, CHAT, model="bagel-image", messages=turns, **QUICK)
    assert file_in(edited["choices"][0]["message"]["images"]) == second


def test_litellm(server, tmp_path):
    if not LITELLM.exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("no LiteLLM: `make test-system` installs it")
    (tmp_path / "source.png").write_bytes(PICTURES[0])
    command = [LITELLM, Path(__file__).with_name("litellm_calls.py"), str(server.openai_port), server.key]
    offline = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS")
    env = {f"LITELLM_LOCAL_{name}": "True" for name in offline} | {"LITELLM_MODE": "PRODUCTION"}
    ran = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr

    first, second = picture_and_edit(server)
    edited = server.client.generate("bluer", PICTURES[0], **QUICK).image_bytes
    answer = server.client.generate("a cat", modality="text", max_tokens=12).text
    assert json.loads(ran.stdout.splitlines()[-1]) == {
        "answer": answer,
        "response": answer,
        "drawn": data_url(first),
        "streamed": [f"![image]({data_url(first)})", data_url(first)],
        "continued": data_url(second),
        "generation": base64.b64encode(first).decode(),
        "edit": base64.b64encode(edited).decode(),
        "elsewhere": [],
    }
