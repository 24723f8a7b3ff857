"""`step_cache`: what it skips, what it forecasts, and what it must leave alone."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.support import small
from triton_omni import Pipeline
from triton_omni.dit.span_pass import SpanPass
from triton_omni.dit.step_cache import Forecast, computed_steps
from triton_omni.tools.demo.scoring import make_trials

DRAW = {"text_input": "a cat", "seed": 1, "width": 32, "height": 16, "return_latent": True}
EDIT = {**DRAW, "images": [small.as_file(small.noise_image())]}
SHORT = {**DRAW, "num_inference_steps": 16}


def error(found, expected):
    return float(np.linalg.norm(found.latent - expected.latent) / np.linalg.norm(expected.latent))


@pytest.fixture
def passes(monkeypatch):
    """How many branches each denoising step has sent through the transformer."""
    counts, run = [], SpanPass.run

    def counting(self, expert, patches, lora):
        counts.extend([] if self._kv_only else [len(self.contexts)])
        return run(self, expert, patches, lora)

    monkeypatch.setattr(SpanPass, "run", counting)
    return counts


@pytest.mark.parametrize(("inputs", "exact_passes"), [(DRAW, 90), (EDIT, 147)], ids=["draw", "edit"])
def test_half_takes_under_a_third_of_the_passes(small_pipeline, passes, inputs, exact_passes):
    exact, updates = small_pipeline.generate(**inputs), []
    assert sum(passes) == exact_passes
    passes.clear()
    cached = small_pipeline.generate(**inputs, step_cache=0.5, on_update=updates.append)
    assert sum(passes) < exact_passes / 3
    assert 0 < error(cached, exact) < 0.03
    assert [update.step for update in updates if update.event == "step"] == list(range(1, 50))


def test_zero_is_exact_and_guidance_survives(small_pipeline):
    """https://github.com/vllm-project/vllm-omni/issues/4659"""
    exact = {scale: small_pipeline.generate(**SHORT, cfg_text_scale=scale) for scale in (1, 4)}
    assert error(small_pipeline.generate(**SHORT, step_cache=0), exact[4]) == 0
    for scale, other in (1, 4), (4, 1):
        cached = small_pipeline.generate(**SHORT, cfg_text_scale=scale, step_cache=0.5)
        assert 0 < error(cached, exact[scale]) < error(cached, exact[other]) / 4
    assert error(small_pipeline.generate(**SHORT, step_cache=0.5), cached) == 0, "it must repeat itself"


def test_guidance_that_lies_between_two_computed_steps_is_not_skipped(small_pipeline):
    def effect(step_cache):
        guided, unguided = (
            small_pipeline.generate(**SHORT, cfg_interval=interval, step_cache=step_cache).latent
            for interval in [(0.75, 0.85), (0, 0)]  # the first holds steps 6 and 7; 5 and 9 are computed
        )
        return guided - unguided

    exact = effect(0)
    assert np.linalg.norm(effect(1) - exact) < np.linalg.norm(exact) / 2


def test_times_that_round_to_the_same_number_give_a_picture(small_pipeline):
    one_time = Forecast()
    for value in 1.0, 2.0:
        one_time.record(1.0, {"gen": torch.full((1, 2), value)})
    assert one_time.predict(0.5, ["gen"])["gen"].tolist() == [[2.0, 2.0]]
    assert np.isfinite(small_pipeline.generate(**SHORT, timestep_shift=1e-6, step_cache=1).latent).all()


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 9, 49, 999])
def test_more_skips_more_but_never_the_ends_or_one_of_very_few(steps):
    plans = [list(computed_steps(steps, lambda _: ["gen"], tenths / 10)) for tenths in range(11)]
    assert plans[0] == list(range(steps))
    counts = [len(plan) for plan in plans]
    assert counts == sorted(counts, reverse=True)
    assert steps < 49 or len(set(counts[::2])) == 6
    assert all(plan[0] == 0 and plan[-1] == steps - 1 and len(plan) >= min(steps, 4) for plan in plans)


def test_a_slope_is_followed_only_where_the_last_one_came_true():
    forecast = Forecast()
    for time, steady, turning in (1.0, 0.0, 0.0), (0.75, 1.0, 1.0), (0.5, 2.0, 0.5):
        forecast.record(time, {"gen": torch.tensor([[steady], [turning]])})
    assert forecast.predict(0.25, ["gen"])["gen"].tolist() == [[3.0], [0.5]]


def test_a_branch_that_joins_late_keeps_its_distance_from_gen():
    forecast = Forecast()
    for time in 1.0, 0.75:
        forecast.record(time, {"gen": torch.tensor([[time]])})
    forecast.record(0.5, {"gen": torch.tensor([[0.5]]), "cfg_text": torch.tensor([[1.5]])})
    assert forecast.predict(0.25, ["gen", "cfg_text"]) == {"gen": 0.25, "cfg_text": 1.25}


def test_on_the_demo_model_it_is_right_and_beats_fewer_steps():
    with Pipeline(dtype="float32", self_check=False) as pipeline:
        for trial in make_trials("draw", 1) + make_trials("edit", 1):
            exact, cached, fewer = (
                trial.run(partial(pipeline.generate, **options, return_latent=True))
                for options in ({}, {"step_cache": 0.5}, {"num_inference_steps": 17})
            )
            assert trial.fault(cached) is None
            assert error(cached, exact) < error(fewer, exact)
