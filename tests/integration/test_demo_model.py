"""The bundled model's size and scores, and proof that the scores can fail."""

import pytest
from msgspec.structs import replace

from triton_omni import Pipeline
from triton_omni.bagel import demo
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.dit.stage import DitStage
from triton_omni.jobs.messages import DenoiseJob
from triton_omni.tools.demo.scoring import SKILLS, find_faults


@pytest.fixture(scope="module")
def pipeline():
    with Pipeline() as pipeline:
        yield pipeline


def test_the_checkpoint_is_small_and_suits_tensorrt_llm():
    assert sum(path.stat().st_size for path in demo.CHECKPOINT.iterdir()) <= 12_000_000
    assert Checkpoint(demo.CHECKPOINT).config.transformer.head_size == 64


@pytest.mark.parametrize("skill", SKILLS)
def test_each_skill_is_right_in_all_of_twenty_trials(pipeline, skill):
    assert find_faults(pipeline.generate, skill, 20) == []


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
