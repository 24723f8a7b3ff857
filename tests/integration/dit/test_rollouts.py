"""Noisy updates, and the trajectory from which a trainer computes their log-probabilities again."""

import numpy as np
import pytest
import torch

from tests.support.adapters import Trained
from tests.support.calls import Bytes
from tests.support.plain import PlainBagel
from tests.support.rollouts import EDIT_ROLLOUT, ROLLOUT, as_bytes, distance
from tests.support.server import wait_until
from tests.support.workload import CHAT, CORNER, EDIT, ENDLESS_PICTURE, PICTURE, RED, WIDE
from triton_omni import InvalidArgument, Pipeline, StageFailed
from triton_omni.jobs.messages import Sample
from triton_omni.kv import outbox

LATENT_BYTES = 12 * 64 * 4  # of `ROLLOUT`


@pytest.mark.parametrize(
    "changes", [{}, {"sde_window": (5, 3), "noise_level": 0.1}, {"sde_window": None, "timestep_shift": 1.0}]
)
def test_a_plain_pass_gives_a_draws_log_probabilities(small_pipeline, plain, changes):
    result = small_pipeline.generate(**ROLLOUT | changes)
    count = ((ROLLOUT | changes)["sde_window"] or (0, 14))[1]
    assert [(each.shape, each.dtype) for each in result.trajectory] == [
        (shape, np.float32) for shape in [(count + 1, 12, 64), (count,), (count,)]
    ]
    assert distance(plain, result) <= 1e-5
    assert result.trajectory.log_probs == pytest.approx(-0.5, abs=0.1)  # so the noise has that spread
    result.info["request"]["text_input"] = "a dog"
    assert distance(plain, result) > 1e-4


def test_a_plain_pass_with_pefts_merged_weights_gives_an_edits(small_checkpoint, plain, tmp_path):
    trained = Trained(small_checkpoint)
    with Pipeline(small_checkpoint, dtype="float32", max_adapter_bytes="1MB") as pipeline:
        pipeline.load_adapter("policy", trained.save(tmp_path / "adapter"))
        result = pipeline.generate(**EDIT_ROLLOUT, lora="policy")
    assert distance(PlainBagel(trained.merge(tmp_path / "merged")), result, RED) <= 1e-5
    assert distance(plain, result, RED) > 1e-3


def test_updates_outside_the_window_are_eulers(small_pipeline, plain):
    inputs = {**ROLLOUT, "num_inference_steps": 4, "timestep_shift": 1.0, "cfg_text_scale": 1.0}
    result = small_pipeline.generate(**inputs | {"sde_window": (1, 1)}, return_latent=True)
    before, after = torch.from_numpy(result.trajectory.latents)
    noise, prompt = torch.randn(12, 64, generator=torch.Generator().manual_seed(1)), [plain.text("a cat")]
    assert torch.allclose(before, noise - plain.velocity(prompt, noise, 3, 1.0) / 3, atol=1e-5)
    assert np.allclose(result.latent, after - plain.velocity(prompt, after, 3, 1 / 3) / 3, atol=1e-5)


def test_noise_depends_on_the_seed_and_the_step_alone(small_pipeline):
    def log_probs(**changes):  # each is the mean square of its noise, over -2
        return small_pipeline.generate(**ROLLOUT | changes).trajectory.log_probs

    whole = log_probs(sde_window=None)
    assert log_probs(sde_window=(4, 2), noise_level=0.5, text_input="a") == pytest.approx(
        whole[4:6], abs=1e-5
    )
    others = np.concatenate([log_probs(sde_window=None, seed=seed) for seed in (2, 2**32 + 1)])
    assert len(set(np.concatenate([whole, others]).round(6))) == 3 * len(whole)


@pytest.mark.parametrize("inputs", [PICTURE, {**EDIT, "num_inference_steps": 9, "step_cache": 0.5}, CHAT])
def test_a_level_of_0_changes_no_byte(small_pipeline, inputs):
    plain = small_pipeline.generate(**inputs, return_latent=True)
    quiet = small_pipeline.generate(**inputs, return_latent=True, noise_level=0, sde_window=(0, 2))
    assert (Bytes.of(quiet), quiet.trajectory, plain.trajectory) == (Bytes.of(plain), None, None)


@pytest.mark.parametrize("inputs", [ROLLOUT, EDIT_ROLLOUT, {**ROLLOUT, "think": True, "max_tokens": 3}])
def test_each_of_n_rollouts_is_its_seeds_alone(small_pipeline, inputs):
    updates = []
    group = small_pipeline.generate_many(**inputs, n=3, previews=1, on_update=updates.append)
    alone = [small_pipeline.generate(**inputs | {"seed": inputs["seed"] + index}) for index in range(3)]
    assert list(map(as_bytes, group)) == list(map(as_bytes, alone))
    assert sorted(update.sample for update in updates if update.event == "preview") == [0, 1, 2]
    again = small_pipeline.generate(images=inputs.get("images"), **group[2].info["request"])
    assert as_bytes(again) == as_bytes(alone[2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step_cache": 0.5}, "step_cache is 0.5: must be 0 with noise_level"),
        ({"sde_window": (13, 2)}, r"sde_window is \[13, 2\]: .* ends at update 14, .* the last is 13"),
        ({"sde_window": (14, 1), "noise_level": 0}, r"sde_window is \[14, 1\]"),
        ({"sde_window": (3, 0)}, "sde_window .* must have a count of 1 or more"),
        ({"sde_window": (-1, 2)}, r"sde_window\[0\] is -1"),
        ({"sde_window": (0.2, 0.8)}, r"sde_window\[0\] is 0.2"),
        ({"noise_level": -1}, "noise_level is -1"),
        ({"noise_level": 1e-9}, "noise_level is 1e-09: must be 0, or at least"),
        ({"modality": "interleaved"}, "noise_level needs modality image"),
        ({"images": [WIDE], "mask": CORNER}, "noise_level must be 0 with mask"),
        ({"n": 33}, "n is 33 pictures: the limit, max_image_requests, is 32"),
        ({"n": 0}, "n is 0: must be a whole number"),
        ({"n": 2, "seed": 2**63 - 1}, "the last seed must be below"),
    ],
)
def test_what_cannot_be_rolled_out_is_refused_by_name(small_pipeline, changes, message):
    with pytest.raises(InvalidArgument, match=message):
        small_pipeline.generate_many(**{"n": 1} | ROLLOUT | changes)


def test_times_that_float32_cannot_tell_apart_are_refused(rig):
    inputs = {**ROLLOUT, "timestep_shift": 1000, "num_inference_steps": 1_000_000}
    assert "leave sde_window an empty update" in rig.start(inputs).error_text()


def test_a_trajectory_counts_in_the_lease(make_rig):
    rig, leases = make_rig(kv_store_bytes=100 * LATENT_BYTES), []
    endless = {**ROLLOUT, "num_inference_steps": ENDLESS_PICTURE["num_inference_steps"], "timestep_shift": 1}
    for changes in {"noise_level": 0}, {"sde_window": (0, 60)}:
        running = rig.start(endless | changes)
        leases.append(wait_until(lambda: rig.metrics.values["kv_leased_bytes"]))
        if not changes.get("sde_window"):
            rig.coordinator.abort(running.id)
            running.ending()
    assert leases[1] - leases[0] == 61 * LATENT_BYTES + 60 * 8
    waiting = rig.start({**ROLLOUT, "num_inference_steps": 61, "sde_window": None})
    wait_until(lambda: rig.metrics.values["requests_waiting:store"] == 1)
    error = rig.start(endless | {"sde_window": (0, 100)}).error_text()
    assert error.startswith("invalid_argument: the trajectory of sde_window's 100 updates")
    assert "kv_store_bytes" in error
    rig.coordinator.abort(running.id)
    assert len(waiting.result().trajectory.latents) == 61
    rig.assert_idle()


def test_a_trajectory_travels_beside_its_answer_and_expires_if_nobody_takes_it(rig):
    rig.coordinator._outbox.close()
    rig.coordinator._outbox = outbox.Outbox(rig.folder, expiry_s=0.3)
    request = rig.start(ROLLOUT)
    assert request.ending().trajectory.size == 3 * LATENT_BYTES + 2 * 8
    wait_until(lambda: not any(rig.folder.iterdir()), what="an empty outbox")
    with pytest.raises(StageFailed, match="the trajectory expired"):
        request.result()


def test_a_slow_callback_does_not_lose_a_trajectory(small_pipeline):
    def wait_for_the_end(_):
        wait_until(lambda: not small_pipeline._coordinator.busy)
        keys = [key for _, key in small_pipeline._coordinator._outbox._keys]
        assert not small_pipeline._coordinator._outbox._store._path(keys[-1]).exists()  # so it cannot expire

    assert small_pipeline.generate(**ROLLOUT, on_update=wait_for_the_end).trajectory


def test_a_cancelled_group_leaves_only_the_trajectories_that_it_has_sent(rig):
    request = rig.start({**ROLLOUT, "num_inference_steps": 100}, samples=4)
    wait_until(lambda: any(isinstance(event, Sample) for event in request.events))
    rig.coordinator.abort(request.id)
    request.ending()
    assert all(sample.trajectory for sample in request.samples())
    rig.assert_idle()
