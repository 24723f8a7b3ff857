"""Tokenising, sampling, and where an answer ends."""

from collections import Counter

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import reference
from triton_omni import InvalidArgument, Pipeline
from triton_omni.ar.sampling import sample, sample_rows
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.tokenizer import Tokenizer
from triton_omni.coordinator.transcript import Transcript
from triton_omni.jobs import Decoding

TOKENIZER = Tokenizer(Checkpoint(reference.CHECKPOINT))
LIBRARY = tokenizers.Tokenizer.from_file(str(reference.CHECKPOINT / "tokenizer.json"))
CHAT = {**reference.request("chat"), "max_tokens": 20}
CHAT_TEXT = reference.CASES["chat"]["expected"]["text"][:20]


def streamed(ids, stop=(), thinks=False):
    transcript = Transcript(TOKENIZER, stop, thinks)
    return "".join(map(transcript.add, ids)) + transcript.finish()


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
    for before in ("", f" <think>{thought}</think>"):
        assert streamed(TOKENIZER.encode(before + answer), [stop], True) == before + answer.partition(stop)[0]
    assert streamed(TOKENIZER.encode(f"<think>{thought}"), [stop], True) == f"<think>{thought}"


def test_stop_ends_an_answer(reference_server):
    result = reference_server.client.generate(**CHAT, stop=["never", "1Z7"])
    assert result.text == CHAT_TEXT.partition("1Z7")[0] != CHAT_TEXT
    assert result.info["finish_reason"] == "stop"
    assert result.info["usage"]["completion_tokens"] == len(result.text) + 3


def test_ignore_eos_decodes_past_the_end(reference_server):
    inputs = {**reference.request("think_to_image"), "num_inference_steps": 2}
    ended, going_on = (reference_server.client.generate(**inputs, ignore_eos=x) for x in (False, True))
    assert (ended.info["finish_reason"], going_on.info["finish_reason"]) == ("stop", "length")
    assert going_on.text.startswith(ended.text + "<|im_end|>")
    assert going_on.info["usage"]["completion_tokens"] == 40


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
    logits, decoding = torch.tensor([0.1, 0.6, 0.3]).log(), Decoding(1, (), temperature, top_p, seed=1)
    counts = Counter(int(sample(logits, decoding, draw)) for draw in range(3000))
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx(expected, abs=0.03)
    assert all(expected[token] for token in counts)


def test_a_rows_token_owes_nothing_to_the_rows_beside_it():
    logits = torch.randn(40, 1001, generator=torch.Generator().manual_seed(0)).bfloat16()
    draws = [(Decoding(1, (), n % 3 * 0.7, 1 - n % 4 / 5, seed=n), 40 - n) for n in range(40)]
    alone = [int(sample(row, *draw)) for row, draw in zip(logits, draws, strict=True)]
    assert sample_rows(logits, draws).tolist() == alone != logits.argmax(1).tolist()


def test_sampled_text_is_set_by_the_seed(small_pipeline):
    inputs = {"modality": "text", "max_tokens": 16, "ignore_eos": True, "temperature": 1.0}
    first, again, other = (small_pipeline.generate("hello", seed=seed, **inputs).text for seed in (1, 1, 2))
    assert first == again != other


def test_sampling_does_not_draw_from_the_pictures_noise(small_pipeline):
    inputs = {"think": True, "kv_transfer_criteria": "prefill_finished", "seed": 1, "num_inference_steps": 3}
    silent = small_pipeline.generate("a cat", **inputs)
    talking = small_pipeline.generate(
        "a cat", stop_after_transfer=False, temperature=1, max_tokens=9, **inputs
    )
    assert talking.text
    assert talking.image_bytes == silent.image_bytes


def test_sampled_decoding_goes_on_past_a_trigger_as_if_unbroken(reference_server):
    inputs = {"think": True, "temperature": 1.0, "max_tokens": 16, "seed": 3, "ignore_eos": True}
    inputs |= {"width": 32, "height": 32, "num_inference_steps": 2}
    whole = reference_server.client.generate("a car", **inputs).text
    inputs["kv_transfer_token"] = trigger = next(letter for letter in whole if letter.isdigit())
    stopped, continued = (
        reference_server.client.generate("a car", **inputs, stop_after_transfer=stop)
        for stop in (True, False)
    )
    assert stopped.text == whole[: whole.index(trigger) + 1] != whole
    assert continued.text == whole
    assert continued.image_bytes == stopped.image_bytes


def test_decoding_ends_with_length_where_the_pool_does(small_checkpoint):
    with Pipeline(small_checkpoint, kv_cache_tokens=150) as pipeline:
        answer = pipeline.generate("hi", modality="text", ignore_eos=True)
        assert (answer.info["finish_reason"], sum(answer.info["usage"].values())) == ("length", 149)
        drawn = pipeline.generate(
            "hi", think=True, ignore_eos=True, temperature=1, seed=1, num_inference_steps=2
        )
        assert drawn.info["finish_reason"] == "length"
        assert drawn.info["branches"]["gen"]["tokens"] <= 150
        with pytest.raises(InvalidArgument, match=r"text_input needs \d+ tokens.*kv_cache_tokens, is 150"):
            pipeline.generate("9" * 149)
