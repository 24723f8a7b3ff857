"""What the authors' code computes, with the AR stage on the TensorRT-LLM engine."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.adapters import BOTH_EXPERTS, Trained
from tests.support.engine_rig import PLACEMENT, stand_in_only
from tests.support.workload import THINKING_EDIT
from triton_omni import Pipeline


@pytest.fixture(scope="module")
def float32_pipeline(library):
    with Pipeline(reference.CHECKPOINT, ar_engine="trtllm", kv_cache_tokens=8192, **PLACEMENT) as pipeline:
        yield pipeline


def report(name, result):
    """Shown by `pytest -rP`."""
    expected = reference.CASES[name]["expected"]
    if result.text != expected.get("text", ""):
        print(f"{name}: other text")
    elif result.image:
        print(f"{name}: latent error {reference.latent_error(name, result.latent):.2g}")


@stand_in_only
@pytest.mark.parametrize("name", reference.CASES)
def test_float32(float32_pipeline, name):
    result = float32_pipeline.generate(**reference.request(name))
    report(name, result)
    reference.assert_matches(name, result, "float32")


@stand_in_only
@pytest.mark.parametrize("name", ["interleaved_from_text", "interleaved_maze"])
def test_interleaved(float32_pipeline, name):
    reference.assert_parts_match(name, float32_pipeline.generate(**reference.request(name)))


@stand_in_only
def test_a_merged_adapter_reaches_the_engine(library, small_checkpoint, small_pipeline, tmp_path):
    adapter, inputs = (
        Trained(small_checkpoint, targets=BOTH_EXPERTS),
        {**THINKING_EDIT, "return_latent": True},
    )
    path = adapter.save(tmp_path / "lora")
    with Pipeline(small_checkpoint, merge_lora=path, ar_engine="trtllm", **PLACEMENT) as pipeline:
        found = pipeline.generate(**inputs)
    with Pipeline(adapter.merge(tmp_path / "merged"), dtype="float32") as pipeline:
        expected = pipeline.generate(**inputs)
    assert found.text == expected.text != small_pipeline.generate(**inputs).text
    assert np.linalg.norm(found.latent - expected.latent) < 1e-4 * np.linalg.norm(expected.latent)
