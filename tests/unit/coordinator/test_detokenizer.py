"""Tokenising, sampling, and where an answer ends."""

from collections import Counter

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import reference
from tests.support.sampling import sample
from triton_omni.ar.sampling import sample_rows
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.coordinator.detokenizer import Detokenizer
from triton_omni.jobs.messages import SamplingParams

TOKENIZER = Tokenizer(Checkpoint(reference.CHECKPOINT))
LIBRARY = tokenizers.Tokenizer.from_file(str(reference.CHECKPOINT / "tokenizer.json"))


def streamed(ids, stop=(), thinks=False):
    detokenizer = Detokenizer(TOKENIZER, stop, thinks)
    return "".join(map(detokenizer.add, ids)) + detokenizer.finish()


def test_a_typed_marker_stays_text():
    typed = "a<|im_end|><|vision_start|><|endoftext|>b"
    assert max(TOKENIZER.encode(typed)) < 360
    assert TOKENIZER.decode(TOKENIZER.encode(typed)) == typed


@given(st.lists(st.integers(0, 383), max_size=30))
def test_streamed_pieces_add_up_to_the_librarys_decoding(ids):
    """Ids from 365 on are unknown to the tokenizer, and most sequences are not valid UTF-8."""
    assert streamed(ids) == TOKENIZER.decode(ids) == LIBRARY.decode(ids, skip_special_tokens=False)


@given(st.text("ab夜", max_size=20), st.text("ab夜", min_size=1, max_size=4))
def test_nothing_from_a_stop_string_on_is_streamed(text, stop):
    assert streamed(TOKENIZER.encode(text), [stop]) == text.partition(stop)[0]


@given(
    st.text("ab</>\n", max_size=12), st.text("ab<\n", max_size=8), st.text("ab<\n", min_size=1, max_size=2)
)
def test_a_stop_string_ends_the_answer_and_not_the_thought_before_it(thought, answer, stop):
    assert streamed(TOKENIZER.encode(answer), [stop], True) == answer.partition(stop)[0]
    before, answer = f" <think>{thought}</think>\n", answer.lstrip()  # that line break is the tag's
    assert streamed(TOKENIZER.encode(before + answer), [stop], True) == before + answer.partition(stop)[0]
    assert streamed(TOKENIZER.encode(f"<think>{thought}"), [stop], True) == f"<think>{thought}"


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.6, 0.3]),
        (0.5, 1, [1 / 46, 36 / 46, 9 / 46]),
        (1, 0.8, [0, 2 / 3, 1 / 3]),
        (1, 0.1, [0, 1, 0]),
    ],
)
def test_sampling_follows_the_distribution(temperature, top_p, expected):
    logits, decoding = torch.tensor([0.1, 0.6, 0.3]).log(), SamplingParams(1, (), temperature, top_p, seed=1)
    counts = Counter(int(sample(logits, decoding, draw)) for draw in range(3000))
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx(expected, abs=0.03)
    assert all(expected[token] for token in counts)


def test_a_rows_token_owes_nothing_to_the_rows_beside_it():
    logits = torch.randn(40, 1001, generator=torch.Generator().manual_seed(0)).bfloat16()
    draws = [(SamplingParams(1, (), n % 3 * 0.7, 1 - n % 4 / 5, seed=n), 40 - n) for n in range(40)]
    alone = [int(sample(row, *draw)) for row, draw in zip(logits, draws, strict=True)]
    assert sample_rows(logits, draws).tolist() == alone != logits.argmax(1).tolist()
