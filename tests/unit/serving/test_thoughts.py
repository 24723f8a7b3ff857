"""A thought is told from its answer in the same way, wherever the text is cut into pieces."""

from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_omni.api.request import Request
from triton_omni.serving.openai.wire.thoughts import ThoughtSplitter


def split(pieces, **inputs):
    splitter, parts = ThoughtSplitter(Request(text_input="", **inputs)), defaultdict(str)
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        for key, text in splitter.add(piece, final).items():
            parts[key] += text
    return parts["reasoning_content"], parts["content"]


@pytest.mark.parametrize(
    ("text", "modality", "think", "expected"),
    [
        ("<think>\na < b\n</think>\n\nyes ", "text", True, ("a < b", "yes ")),
        ("<think>cut short </thi", "text", True, ("cut short </thi", "")),
        (" no thought", "text", True, ("", " no thought")),
        ("<thi", "text", True, ("", "<thi")),
        ("<think>a</think>b</think>", "text", True, ("a", "b</think>")),
        ("<think>a</think>b", "text", False, ("", "<think>a</think>b")),
        ("<think> grass is green </think>", "image", True, ("grass is green", "")),
        ("<think>a</think> b", "image", True, ("a b", "")),
        ("untagged", "image", True, ("untagged", "")),
    ],
)
def test_what_is_thought_and_what_is_answer(text, modality, think, expected):
    assert split([text], modality=modality, think=think) == expected
    assert split(text, modality=modality, think=think) == expected


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", "ink>", " ", "\n", "a"]), max_size=10),
    st.sampled_from(["text", "image"]),
)
def test_pieces_give_what_the_whole_gives(pieces, modality):
    whole = split(["".join(pieces)], modality=modality, think=True)
    assert split(pieces, modality=modality, think=True) == whole
    assert split("".join(pieces), modality=modality, think=True) == whole


def test_a_thought_is_not_held_until_it_ends():
    splitter = ThoughtSplitter(Request(text_input="", modality="text", think=True))
    assert splitter.add("<think>so far") == {"reasoning_content": "so far"}
