"""The recipe `benchmark`, against what the authors' benchmark scripts compute."""

import pytest

from tests.support import reference, small
from tests.support.workload import CHAT, INTERLEAVED, PICTURE, RED, THINKING_EDIT, WIDE
from triton_omni import InvalidArgument, Pipeline
from triton_omni.api.images import Size
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.spec.geometry import fit_for_benchmark_output, fit_for_benchmark_vit


@pytest.fixture(scope="module")
def pipeline():
    with Pipeline(reference.CHECKPOINT, dtype="float32") as pipeline:
        yield pipeline


def tokens(result):
    return {name: branch["tokens"] for name, branch in result.info["branches"].items()}


@pytest.mark.parametrize("name", reference.BENCHMARKS)
def test_the_scripts_results(pipeline, name):
    expected, result = reference.BENCHMARKS[name]["expected"], pipeline.generate(**reference.request(name))
    assert (result.text, tokens(result)) == (expected["text"], expected["tokens"])
    if result.image:
        assert reference.latent_error(name, result.latent) <= reference.TOLERANCES["float32"]
    else:
        assert [each["logprob"] for each in result.logprobs] == pytest.approx(expected["logprobs"], abs=2e-5)


@pytest.mark.parametrize(
    ("size", "for_a_question", "for_an_edit", "output"),
    [
        ((200, 160), (476, 378), (476, 378), (640, 512)),
        ((2520, 54), (980, 28), (980, 14), (1024, 16)),
        ((4, 172), (28, 980), (28, 980), (32, 1024)),
    ],
)
def test_the_scripts_sizes(size, for_a_question, for_an_edit, output):
    size, config = Size(*size), Checkpoint(reference.CHECKPOINT).config
    assert fit_for_benchmark_vit(size, config, draws=False) == for_a_question
    assert fit_for_benchmark_vit(size, config, draws=True) == for_an_edit
    assert fit_for_benchmark_output(size, config) == output


def test_an_edit_has_the_size_of_its_first_source(small_pipeline):
    inputs = {"images": [WIDE, RED], "num_inference_steps": 2}
    assert small_pipeline.generate("a", **inputs, recipe="benchmark").image.size == (64, 32)
    assert small_pipeline.generate("a", **inputs).image.size == (64, 64)


def test_the_cache_tells_the_recipes_apart_where_only_the_pixels_differ(rig):
    question = {**CHAT, "images": [small.as_file(small.noise_image(3, (200, 200)))], "logprobs": True}
    demo, first, again = (
        rig.start({**question, "recipe": recipe}).result() for recipe in ("demo", "benchmark", "benchmark")
    )
    assert tokens(demo) == tokens(first)
    assert demo.logprobs != first.logprobs == again.logprobs
    assert first.info["cached_tokens"] == 0 < again.info["cached_tokens"]


def test_the_lease_grows_by_the_second_copy_of_a_thought(rig):
    leases, submit = [], rig.dit.submit
    rig.dit.submit = lambda *job: (leases.append(rig.metrics.values["kv_leased_bytes"]), submit(*job))

    def lease(recipe, max_tokens):
        rig.answer(
            {**THINKING_EDIT, "recipe": recipe, "max_tokens": max_tokens, "cache_salt": str(len(leases))}
        )
        rig.assert_idle()
        return leases[-1]

    growth = [lease(recipe, 14) - lease(recipe, 4) for recipe in ("demo", "benchmark")]
    assert growth == [20 * small.TOKEN_BYTES, 30 * small.TOKEN_BYTES]


def test_without_a_source_the_branch_without_images_is_the_main_one(rig):
    inputs = {**PICTURE, "think": True, "max_tokens": 5, "cfg_img_scale": 1.5, "recipe": "benchmark"}
    rig.answer(inputs)
    (job,) = rig.stages.dit.jobs
    assert job.branches["cfg_img"] == job.branches["gen"] != job.branches["cfg_text"] == ()


def test_a_given_thought_is_read_like_a_decoded_one(small_pipeline):
    inputs = {**PICTURE, "images": [RED], "recipe": "benchmark"}
    plain, begun = (tokens(small_pipeline.generate(**inputs, answer_prefix=text)) for text in ("", "123"))
    assert {name: begun[name] - plain[name] for name in plain} == {"gen": 5, "cfg_text": 0, "cfg_img": 5}


def test_no_script_interleaves(small_pipeline):
    with pytest.raises(InvalidArgument, match="recipe must be demo for an interleaved answer"):
        small_pipeline.generate(**INTERLEAVED, recipe="benchmark")
