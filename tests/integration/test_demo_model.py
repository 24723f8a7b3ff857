"""The bundled model's size and scores, and proof that the scores can fail."""

import pytest
from msgspec.structs import replace

from triton_omni import Pipeline
from triton_omni.bagel import demo
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.dit.stage import DitStage
from triton_omni.jobs.messages import DenoiseJob
from triton_omni.tools.demo.scoring import SKILLS, find_faults, picture_fault, read_picture


@pytest.fixture(scope="module")
def pipeline():
    with Pipeline() as pipeline:
        yield pipeline


def test_the_checkpoint_is_small_and_suits_tensorrt_llm():
    assert sum(path.stat().st_size for path in demo.CHECKPOINT.iterdir()) <= 12_000_000
    assert Checkpoint(demo.CHECKPOINT).config.transformer.head_size == 64


@pytest.mark.parametrize("skill", SKILLS)
def test_each_skill_is_right_in_all_of_its_first_trials(pipeline, skill):
    assert find_faults(pipeline.generate, skill, 6 if skill == "interleave" else 20) == []


def test_an_open_color_follows_the_seed_and_a_second_round_edits_it(pipeline):
    prompt, colors = "draw any circle, make it green and name its color", set()
    for seed in range(4):
        result = pipeline.generate(prompt, modality="interleaved", seed=seed, num_inference_steps=10)
        _, first, _, second, answer = result.parts
        assert (picture_fault(second, "green", "circle", first), answer) == (None, "the circle is green")
        colors.add(read_picture(first).figure.color)
    assert len(colors) > 1


def test_a_plain_request_gets_a_hint_and_no_picture_when_interleaved(pipeline):
    result = pipeline.generate("draw a red circle", modality="interleaved")
    assert result.parts == ["ask me to draw any circle and name its color"]


def test_the_scores_collapse_when_two_tickets_are_swapped(pipeline, monkeypatch):
    submit = DitStage.submit

    def swapping(stage, job, emit):
        if isinstance(job, DenoiseJob):
            swapped = {"gen": job.branches["cfg_text"], "cfg_text": job.branches["gen"]}
            job = replace(job, branches=job.branches | swapped)
        submit(stage, job, emit)

    monkeypatch.setattr(DitStage, "submit", swapping)
    for skill in "draw", "edit", "think":
        assert len(find_faults(pipeline.generate, skill, 6)) >= 5, skill
