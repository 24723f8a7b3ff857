"""OpenAI's `param` is read from the start of a refusal, whose grammar is public."""

import pytest

from triton_omni import InvalidArgument
from triton_omni.jobs import intake
from triton_omni.serving.openai.wire.errors import translate
from triton_omni.settings import Settings


@pytest.mark.parametrize(
    ("inputs", "files", "param"),
    [
        ({"text_input": None}, [], "prompt"),
        ({"text_input": "x" * (2 << 20)}, [], "prompt"),
        ({"width": 15}, [], "width"),
        ({"stop": ["fine", ""]}, [], "stop[1]"),
        ({"cfg_interval": [1, 0]}, [], "cfg_interval"),
        ({"messages": "{"}, [], "messages"),
        ({"messages": '[{"role": "user", "content": "", "audio": 1}]'}, [], "messages[0]"),
        ({}, [b"x"] * 9, "images"),
        ({}, [bytes(50 << 20)], "images[0]"),
        ({"seed is 5": 1}, [], None),
    ],
)
def test_a_refusal_starts_with_its_field(inputs, files, param):
    with pytest.raises(InvalidArgument) as refusal:
        intake.make_payload({"text_input": "a cat", **inputs}, files, Settings())
    error = translate(refusal.value, {"text_input": "prompt"}).body["error"]
    assert error["param"] == param
    assert error["message"].startswith(param or "'")
