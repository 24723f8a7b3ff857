"""The bundled model through Triton with default settings, and proof that its scores can fail."""

import re

import pytest
from msgspec.structs import replace

from tests.support.server import Server, run_command
from triton_omni import InvalidArgument, Pipeline, demo
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.demo.scoring import SKILLS, score
from triton_omni.dit.stage import DitStage
from triton_omni.jobs import DenoiseJob


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


def test_the_checkpoint_is_small_and_suits_tensorrt_llm():
    assert sum(path.stat().st_size for path in demo.CHECKPOINT.iterdir()) <= 12_000_000
    assert Checkpoint(demo.CHECKPOINT).config.transformer.head_size == 64


def test_each_skill_is_right_at_least_95_times_in_100(server):
    done = run_command("bench", "--quality", "--trials", 20, "--seed", 0, "--url", server.grpc)
    scores = dict(re.findall(r"^(\w+) +(\d+) of 20", done.stdout, re.MULTILINE))
    assert tuple(scores) == SKILLS, done.stdout + done.stderr
    assert min(map(int, scores.values())) >= 19, done.stdout


def test_the_scores_collapse_when_two_tickets_are_swapped(monkeypatch):
    submit = DitStage.submit

    def swapping(stage, job, emit):
        if isinstance(job, DenoiseJob):
            swapped = {"gen": job.branches["cfg_text"], "cfg_text": job.branches["gen"]}
            job = replace(job, branches=job.branches | swapped)
        submit(stage, job, emit)

    monkeypatch.setattr(DitStage, "submit", swapping)
    with Pipeline() as pipeline:
        scores = score(pipeline.generate, 6, skills=["draw", "edit", "think"])
    assert all(result.right <= 1 for result in scores.values()), scores


def test_the_log_and_the_refusal_of_a_larger_size_say_that_it_is_a_toy(server):
    with pytest.raises(InvalidArgument, match="at most 64") as refusal:
        server.client.generate("a red circle", width=1024)
    for text in (server.log, str(refusal.value)):
        assert demo.NOTICE in text
