"""What the reference cases leave out, against one plain pass over the same spans."""

import json

import numpy as np
import pytest
import torch

from tests.support import small
from triton_omni import InvalidArgument
from triton_omni.bagel.files.tokenizer import THINK_PROMPTS

FIRST, SECOND, THIRD = (
    small.noise_image(1, (64, 48)),
    small.noise_image(2, (50, 90)),
    small.noise_image(3, (32, 32)),
)
ONE_STEP = {"seed": 5, "num_inference_steps": 2, "cfg_renorm_min": 1.0, "return_latent": True}


def assert_close(latent, expected):
    assert np.linalg.norm(latent - expected.numpy()) / expected.norm() <= 1e-4


def test_a_history_that_does_not_fit_is_refused_whole(small_pipeline):
    turns = json.dumps([{"role": "user", "content": "so much to say " * 20}] * 40)
    with pytest.raises(InvalidArgument, match=r"messages needs \d+ tokens.*context length, is 4096"):
        small_pipeline.generate("well?", messages=turns, modality="text")


def test_the_picture_follows_the_thought_as_it_tokenises_again(small_pipeline, plain):
    changed = 0
    for seed in range(6):
        inputs = {**ONE_STEP, "seed": seed, "think": True, "max_tokens": 12, "temperature": 1.0}
        result = small_pipeline.generate("a cat", cfg_text_scale=1, **inputs)
        thought = plain.text(result.text, from_the_model=True)
        changed += len(thought.embeddings) != result.info["usage"]["completion_tokens"] + 2
        noise = torch.randn(16, 64, generator=torch.Generator().manual_seed(seed))
        context = [plain.text(THINK_PROMPTS["image"]), plain.text("a cat"), thought]
        assert_close(result.latent, noise - plain.velocity(context, noise, rows=4))
    assert changed, "no thought tokenised differently, so the trimming was not tested"


def test_a_prompt_of_several_chunks_is_answered_as_in_one_pass(small_pipeline, plain):
    prompt = "the quick brown fox " * 45
    result = small_pipeline.generate(prompt, modality="text", max_tokens=6, ignore_eos=True)
    assert result.info["usage"]["prompt_tokens"] > 512
    assert result.text == plain.tokenizer.decode(plain.greedy([plain.text(prompt)], 6))


def test_info_shows_the_tree_of_spans(small_pipeline):
    result = small_pipeline.generate("red", FIRST, think=True, max_tokens=3, num_inference_steps=2)
    spans = result.info["spans"]
    assert [(span["kind"], span["parent"], span["branches"]) for span in spans] == [
        ("text", None, ["gen", "cfg_text", "cfg_img"]),
        ("vae", 0, ["gen", "cfg_text"]),
        ("vit", 1, ["gen", "cfg_text"]),
        ("text", 2, ["gen"]),
        ("thought", 3, ["gen"]),
        ("text", 0, ["cfg_img"]),
    ]
    for name, sizes in result.info["branches"].items():
        assert sum(span["tokens"] for span in spans if name in span["branches"]) == sizes["tokens"]
