"""Values that stand for "not set", and the name that is suggested for an unknown one."""

import pytest

from triton_omni.api.request import parse_request
from triton_omni.api.tensors import INPUTS
from triton_omni.api.validation import unknown_name


@pytest.mark.parametrize("minus_one", [-1, "-1"])
def test_minus_one_is_not_set(minus_one):
    request = parse_request({"text_input": "", "seed": minus_one, "top_k": minus_one})
    assert request.given() == {"text_input": "", "top_k": 0}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("prompt", "text_input"),
        ("promt", "text_input"),
        ("cfg_scale", "cfg_text_scale"),
        ("widht", "width"),
        ("TOP-K", "top_k"),
        ("max_new_tokens", "max_tokens"),
        *((far, None) for far in ("stream", "id", "model", "size", "system_prompt", "")),
    ],
)
def test_only_a_near_name_is_suggested(typed, meant):
    advice = f"; did you mean {meant}?" if meant else ""
    assert unknown_name(typed, INPUTS, "input") == f"{typed!r} is not a known input{advice}"


def test_a_synonym_of_an_input_is_not_suggested_for_a_setting():
    assert unknown_name("prompt", ["model"], "setting") == "'prompt' is not a known setting"
