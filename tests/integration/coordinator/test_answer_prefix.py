"""An answer that the caller has begun goes on as if the model had written that beginning."""

import json

import pytest
import torch

from tests.integration.bagel.test_plain_pass import assert_close
from triton_omni import InvalidArgument
from triton_omni.bagel.files.tokenizer import THINK_PROMPTS

ONE_STEP = {"seed": 5, "width": 32, "height": 32, "num_inference_steps": 2, "return_latent": True}


def guided_step(plain, gen, without_text):
    noise = torch.randn(4, 64, generator=torch.Generator().manual_seed(5))
    with_text, without = (plain.velocity(context, noise, rows=2) for context in (gen, without_text))
    return noise - (without + 4 * (with_text - without))


def test_a_text_is_continued_and_only_the_rest_is_returned(small_pipeline, plain):
    inputs = {"modality": "text", "max_tokens": 8, "ignore_eos": True}
    result = small_pipeline.generate("count", answer_prefix="123", **inputs)
    assert result.text == plain.tokenizer.decode(plain.greedy([plain.text("count")], 8, "123"))
    unbegun = small_pipeline.generate("count", **inputs)
    assert result.text != unbegun.text
    assert result.info["usage"]["prompt_tokens"] == unbegun.info["usage"]["prompt_tokens"] + 3


def test_a_picture_reads_the_prefix_in_its_main_branch(small_pipeline, plain):
    result = small_pipeline.generate("a cat", answer_prefix="123", cfg_renorm_min=1, **ONE_STEP)
    assert_close(result.latent, guided_step(plain, [plain.text("a cat"), plain.text("123")], []))


def test_a_thought_goes_on_from_the_prefix(small_pipeline, plain):
    inputs = {**ONE_STEP, "think": True, "max_tokens": 5, "cfg_renorm_min": 1}
    (seven,) = plain.tokenizer.encode("7")
    result = small_pipeline.generate("a cat", answer_prefix="123", logit_bias={seven: 100}, **inputs)
    assert result.text == "77777"
    system = plain.text(THINK_PROMPTS["image"])
    gen = [system, plain.text("a cat"), plain.text("12377777")]
    assert_close(result.latent, guided_step(plain, gen, [system]))


def test_a_begun_answer_has_no_thought_and_an_unread_thought_is_refused(small_pipeline):
    inputs = {"modality": "text", "max_tokens": 8, "answer_prefix": "123"}
    asked, plain = (small_pipeline.generate("count", think=think, **inputs) for think in (True, False))
    assert (asked.text, asked.info["usage"]) == (plain.text, plain.info["usage"])
    with pytest.raises(InvalidArgument, match="answer_prefix is a thought's start"):
        small_pipeline.generate("a", think=True, answer_prefix="1", kv_transfer_criteria="prefill_finished")


def test_a_constraint_may_follow_a_given_thought_but_not_a_begun_answer(small_pipeline):
    inputs = {"modality": "text", "think": True, "structured_outputs": json.dumps({"choice": ["yes", "no"]})}
    assert small_pipeline.generate("so?", answer_prefix="<think>hm</think>", **inputs).text in ("yes", "no")
    with pytest.raises(InvalidArgument, match="structured_outputs needs a whole answer"):
        small_pipeline.generate("so?", answer_prefix="y", **inputs)
