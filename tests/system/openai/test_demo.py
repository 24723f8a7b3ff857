"""What needs a model that makes sense: the documented example, and a thought before an answer."""

import re

import pytest

from tests.support.install import ROOT
from tests.system.openai.support import OpenAIServer, picture_part, text_part
from triton_omni.bagel import demo

DOCS = ROOT / "docs" / "openai.md"


@pytest.fixture(scope="module")
def demo_routes():
    with OpenAIServer() as server:
        yield server


def test_the_documented_examples_run(demo_routes, capsys, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://{demo_routes.http}")  # Triton, which would answer with an error
    examples = re.findall(r"```python\n(.*?)```", DOCS.read_text(encoding="utf-8"), re.DOTALL)
    exec("".join(examples).replace("http://127.0.0.1:8080", demo_routes.url), {})
    assert "green" in capsys.readouterr().out
    assert demo_routes.sdk.models.retrieve("bagel").demo_notice == demo.NOTICE


def test_a_thought_is_kept_apart_from_its_answer(demo_routes):
    circle = demo_routes.client.generate("a red circle", seed=1, num_inference_steps=10).image_bytes
    whole = demo_routes.client.generate("what shape is this?", circle, modality="text", think=True).text
    thought, answer = map(str.strip, re.fullmatch(r"<think>(.+)</think>(.+)", whole, re.DOTALL).groups())

    question = [picture_part(circle), text_part("what shape is this?")]
    message = demo_routes.chat(question, think=True).choices[0].message
    assert (message.reasoning_content, message.content) == (thought, answer)
    deltas = [chunk.choices[0].delta for chunk in demo_routes.chat(question, stream=True, think=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == thought
    assert "".join(delta.content or "" for delta in deltas) == answer
