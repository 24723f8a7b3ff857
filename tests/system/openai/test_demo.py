"""The bundled model with default settings, for what needs a model that makes sense."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.support.install import ROOT, shell
from tests.support.server import run_command
from tests.system.openai.support import QUICK, OpenAIServer, picture_part, text_part
from triton_omni.bagel import demo
from triton_omni.tools.demo.scoring import SKILLS, picture_fault, text_fault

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


def test_the_documented_commands_fill_the_folders_that_geneval_reads(demo_routes, tmp_path):
    figures = [("red", "circle"), ("blue", "square")]
    rows = [
        {"tag": "colors", "include": [{"class": shape, "color": color}], "prompt": f"a {color} {shape}"}
        for color, shape in figures
    ]
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/evaluation_metadata.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    page = (ROOT / "docs/evaluating.md").read_text(encoding="utf-8")
    (commands,) = re.findall(r"```sh\n(triton-omni batch .*?)```", page, re.DOTALL)
    commands = commands.replace("127.0.0.1:8001", f"{demo_routes.grpc} --num-inference-steps 10 --seed 42")
    shell(commands, tmp_path, {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.defpath}"})

    for index, (row, figure) in enumerate(zip(rows, figures, strict=True)):
        folder = tmp_path / f"images/0000{index}"
        assert json.loads((folder / "metadata.jsonl").read_text()) == row
        samples = sorted((folder / "samples").iterdir())
        assert [path.name for path in samples] == [f"0000{sample}.png" for sample in range(4)]
        pictures = [Image.open(path).convert("RGB") for path in samples]
        assert [picture_fault(picture, *figure) for picture in pictures] == [None] * 4
        assert len({picture.tobytes() for picture in pictures}) == 4

    question = [picture_part(samples[0].read_bytes()), text_part("what color is the square?")]
    reply = demo_routes.chat(question, model="bagel-benchmark")
    assert reply.info["request"]["recipe"] == "benchmark"
    assert text_fault(reply.choices[0].message.content, "blue") is None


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


def test_bench_scores_every_skill_of_a_running_server(demo_routes):
    done = run_command("bench", "--quality", "--trials", 1, "--seed", 0, "--url", demo_routes.grpc)
    right = re.findall(r"^(\w+) +1 of 1 +100.0%$", done.stdout, re.MULTILINE)
    assert (done.returncode, tuple(right)) == (0, SKILLS), done.stdout + done.stderr


def test_the_toy_says_what_it_is_and_takes_a_front_ends_usual_size(demo_routes):
    drawn = demo_routes.sdk.images.generate(prompt="a red circle", size="1024x1024", extra_body=QUICK)
    assert (drawn.size, drawn.info["drawn"]) == ("1024x1024", {"width": 64, "height": 64})
    assert demo.NOTICE in demo_routes.log
