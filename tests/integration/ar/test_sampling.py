"""Sampling, and the end of decoding."""

import pytest

from triton_omni import InvalidArgument, Pipeline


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
