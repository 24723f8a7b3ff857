"""The bundled model's size, and proof that its scores can fail."""

from msgspec.structs import replace

from triton_omni import Pipeline
from triton_omni.bagel import demo
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.dit.stage import DitStage
from triton_omni.jobs.messages import DenoiseJob
from triton_omni.tools.demo.scoring import score


def test_the_checkpoint_is_small_and_suits_tensorrt_llm():
    assert sum(path.stat().st_size for path in demo.CHECKPOINT.iterdir()) <= 12_000_000
    assert Checkpoint(demo.CHECKPOINT).config.transformer.head_size == 64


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
