"""Adapters that `peft` wrote, against the checkpoints that `peft` merged."""

import queue
import shutil

import numpy as np
import pytest
from safetensors import safe_open

from tests.integration.bagel.test_checkpoint import edit_json
from tests.support.adapters import BOTH_EXPERTS, Trained
from tests.support.calls import Bytes
from tests.support.server import wait_until
from tests.support.workload import CHAT, EDIT, PICTURE, RED, THINKING_EDIT
from triton_omni import Pipeline, SetupError
from triton_omni.api.errors import InvalidArgument
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.dit.denoiser import Denoiser
from triton_omni.pipeline.memory.needs import adapter_bytes
from triton_omni.rpc.cluster.handshake import identity, mismatch
from triton_omni.settings import Settings

DRAW = {**PICTURE, "width": 64, "height": 32}
REQUESTS = {"draw": DRAW, "edit": EDIT}
TOLERANCE, CHANGE = 1e-4, 0.02  # an adapter must move the latent by the second, or a match means nothing

# What each trainer wraps, and how its keys then begin.
WRITERS = {
    "bagel": ({"wrapped": "bagel"}, "base_model.model.language_model.model.layers."),
    "vllm_omni": ({"wrapped": "", "fused": True}, "base_model.model.bagel.language_model.model.layers."),
    "verl_omni": ({"wrapped": "bagel.language_model.model"}, "base_model.model.layers."),
    "flow_grpo": ({"wrapped": "bagel.language_model"}, "base_model.model.model.layers."),
}
VARIANTS = {
    "rslora": {"use_rslora": True, "lora_alpha": 4},
    "patterns": {
        "rank_pattern": {"k_proj_moe_gen": 2, r"layers\.1\.mlp_moe_gen\.up_proj": 6},
        "alpha_pattern": {r"^language_model.model.layers.0.*o_proj_moe_gen": 20, "v_proj_moe_gen": 3},
    },
    "sparse": {"targets": ["k_proj_moe_gen", "layers.0.mlp_moe_gen.up_proj"], "lora_alpha": 32},
}
ADAPTERS = {name: options for name, (options, _) in WRITERS.items()} | VARIANTS


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def latent(server, inputs, **more):
    if isinstance(server, Pipeline):
        return server.generate(**inputs | more, return_latent=True).latent
    return server.start(inputs | more).result().latent


@pytest.fixture(scope="module")
def trained(small_checkpoint, tmp_path_factory):
    """By name, an adapter's path and the merged checkpoint."""
    paths = {}
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        adapter, folder = Trained(small_checkpoint, seed=seed, **options), tmp_path_factory.mktemp(name)
        whole = name == "flow_grpo"
        path = adapter.save_whole(folder / "lora", lora_alpha=8) if whole else adapter.save(folder / "lora")
        paths[name] = path, adapter.merge(folder / "merged")
    return paths


def flags(trained, *names):
    return [f"{name}={trained[name][0]}" for name in names or trained]


@pytest.fixture(scope="module")
def pipeline(small_checkpoint, trained):
    with Pipeline(small_checkpoint, dtype="float32", lora=flags(trained)) as pipeline:
        yield pipeline


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_the_merged_checkpoints_picture(name, trained, pipeline, make_rig):
    path, merged = trained[name]
    if name in WRITERS:
        with safe_open(path if path.is_file() else path / "adapter_model.safetensors", "numpy") as file:
            assert all(key.startswith(WRITERS[name][1]) for key in file.keys() if "lora_" in key)  # noqa: SIM118
    by_peft, by_us = make_rig(merged), make_rig(merge_lora=str(path))
    for inputs in REQUESTS.values():
        expected = latent(by_peft, inputs)
        assert error(latent(pipeline, inputs), expected) > CHANGE
        assert error(latent(pipeline, inputs, lora=name), expected) < TOLERANCE
        assert error(latent(by_us, inputs), expected) < TOLERANCE


def test_the_scale_multiplies_alpha(small_checkpoint, pipeline, make_rig, tmp_path):
    merged = make_rig(Trained(small_checkpoint, lora_alpha=-4).merge(tmp_path / "merged"))
    assert error(latent(pipeline, EDIT, lora="bagel", lora_scale=-0.5), latent(merged, EDIT)) < TOLERANCE


def test_a_thought_sees_the_source_through_the_adapter(trained, pipeline, make_rig):
    found = pipeline.generate(**THINKING_EDIT, lora="bagel", return_latent=True)
    expected = make_rig(trained["bagel"][1]).start(THINKING_EDIT).result()
    assert found.text == expected.text
    assert error(found.latent, expected.latent) < TOLERANCE


def test_an_adapter_is_merged_before_the_weights_are_quantised(trained, make_rig):
    path, merged = trained["bagel"]
    rigs = make_rig(merge_lora=str(path), quantize="int8"), make_rig(merged, quantize="int8")
    assert rigs[0].answer(EDIT) == rigs[1].answer(EDIT)


def test_the_span_cache_keeps_adapters_and_scales_apart(make_rig, trained, uncached):
    cached, cold = (make_rig(lora=flags(trained), span_cache_bytes=size) for size in (None, 0))
    choices = [{}, {"lora": "bagel"}, {"lora": "bagel", "lora_scale": 0.5}, {"lora": "verl_omni"}]
    expected = [uncached(EDIT), *(cold.answer(EDIT | choice) for choice in choices[1:])]
    assert len(set(expected)) == len(choices)
    for hit in (False, True):
        for choice, wanted in zip(choices, expected, strict=True):
            result = cached.start(EDIT | choice).result()
            assert Bytes.of(result) == wanted
            assert result.info["spans"][0]["cached"] == hit  # the source's VAE span
    assert cached.answer(EDIT | {"lora": "bagel", "lora_scale": 0}) == expected[0]
    cached.assert_idle()


def test_adapters_share_the_spans_that_the_image_expert_has_no_part_in(make_rig, trained, uncached):
    rig, question = make_rig(lora=flags(trained, "bagel")), {**CHAT, "images": [RED]}
    for inputs in ({**DRAW, "user": "ann"}, question):
        assert rig.answer(inputs) == uncached(inputs)
        assert rig.start(inputs | {"lora": "bagel"}).result().info["spans"][0]["cached"]
        assert rig.answer(inputs) == uncached(inputs)
    assert rig.answer(question | {"lora": "bagel"}) == uncached(question)


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16", "quantize": "int8"}], ids=["float32", "int8"])
def test_pictures_with_different_adapters_are_in_flight_together(make_rig, trained, settings, monkeypatch):
    rig = make_rig(lora=flags(trained), **settings)
    requests = [
        {**EDIT, "num_inference_steps": 6, "lora": name, "priority": 5 - 2 * place}
        for place, name in enumerate(["bagel", "", "vllm_omni"])
    ]
    alone = list(map(rig.answer, requests))
    assert len(set(alone)) == len(requests)

    started, order, advance = queue.SimpleQueue(), [], Denoiser.advance

    def let_the_next_overtake(denoiser, turn):
        if turn.start == 0 and (count := len(set(order)) + 1) < len(requests):
            started.put(rig.start(requests[count]))
            wait_until(lambda: sum(bool(task.turns) for task in list(rig.dit._tasks.values())) > count)
        order.append(denoiser)
        advance(denoiser, turn)

    monkeypatch.setattr(Denoiser, "advance", let_the_next_overtake)
    first = rig.start(requests[0]).result()
    assert list(map(Bytes.of, [first, started.get().result(), started.get().result()])) == alone
    assert len(set(order[:3])) == 3
    rig.assert_idle()


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dtype": "bfloat16"}, 0.04),
        ({"quantize": "int8"}, 0.08),
        ({"dtype": "bfloat16", "quantize": "int8"}, 0.08),
    ],
    ids=["bfloat16", "float32+int8", "bfloat16+int8"],
)
def test_fewer_bits_stay_as_near_as_without_an_adapter(make_rig, trained, pipeline, settings, tolerance):
    rig, without = make_rig(lora=flags(trained), **settings), make_rig(**settings)
    for inputs in REQUESTS.values():
        exact = latent(pipeline, inputs, lora="bagel")
        assert (
            error(latent(rig, inputs, lora="bagel"), exact)
            < tolerance
            < error(latent(rig, inputs), exact) / 2
        )
        assert rig.answer(inputs) == without.answer(inputs)


def test_the_fused_kernels_take_an_adapters_products(make_rig, trained, pipeline):
    inputs = {**PICTURE, "num_inference_steps": 2, "cfg_text_scale": 1, "lora": "bagel"}
    for quantize, tolerance in (None, TOLERANCE), ("int8", 0.08):
        rig = make_rig(lora=flags(trained, "bagel"), kernels="fused", quantize=quantize)
        exact = latent(pipeline, inputs)
        assert error(latent(rig, inputs), exact) < tolerance < error(latent(pipeline, inputs, lora=""), exact)


def test_merging_takes_any_part_and_several_adapters(small_checkpoint, trained, make_rig, tmp_path):
    path, once = trained["bagel"]
    everything = Trained(once, "", f"{BOTH_EXPERTS}|.*(q_proj|fc1|llm2vae)", fused=True)
    both = [str(path), str(everything.save(tmp_path / "lora"))]
    by_peft, by_us = make_rig(everything.merge(tmp_path / "merged")), make_rig(merge_lora=both)
    found, expected = (rig.start(THINKING_EDIT).result() for rig in (by_us, by_peft))
    assert found.text == expected.text
    assert error(found.latent, expected.latent) < TOLERANCE
    assert error(latent(make_rig(once), THINKING_EDIT), expected.latent) > CHANGE
    assert found.info["fingerprint"]["weights"] != Checkpoint(small_checkpoint).fingerprint
    with pytest.raises(SetupError, match=r"changes the ViT .* give it with --merge-lora"):
        Pipeline(small_checkpoint, lora=f"both={both[1]}")


def test_info_names_the_adapter_and_the_weights_keep_their_fingerprint(pipeline, small_checkpoint):
    info = pipeline.generate(**PICTURE, lora="bagel", lora_scale=0.5).info
    assert (info["lora"]["name"], info["lora"]["scale"]) == ("bagel", 0.5)
    assert (info["request"]["lora"], info["request"]["lora_scale"]) == ("bagel", 0.5)
    assert info["lora"]["digest"] != pipeline.generate(**PICTURE, lora="rslora").info["lora"]["digest"]
    assert info["fingerprint"]["weights"] == Checkpoint(small_checkpoint).fingerprint
    assert "lora" not in pipeline.generate(**PICTURE).info
    assert "lora" not in pipeline.generate("hi", modality="text", max_tokens=1, lora="bagel").info


def test_a_request_picks_only_by_name(pipeline, small_pipeline, trained):
    for wrong in ("Bagel", str(trained["bagel"][0])):
        with pytest.raises(InvalidArgument, match="this server has bagel, vllm_omni"):
            pipeline.generate(**PICTURE, lora=wrong)
    with pytest.raises(InvalidArgument, match=r"lora_scale is 0\.5: it needs lora"):
        pipeline.generate(**PICTURE, lora_scale=0.5)
    with pytest.raises(InvalidArgument, match="has no adapters; start it with --lora"):
        small_pipeline.generate(**PICTURE, lora="bagel")


def test_a_stage_must_have_the_fronts_adapters(small_checkpoint, trained, tmp_path):
    def differences(stage, **options):
        front = Checkpoint(small_checkpoint, adapters={"style": trained["bagel"][0]})
        pair = Checkpoint(small_checkpoint, **options), front
        return mismatch(*(identity(stage, checkpoint, Settings()) for checkpoint in pair))

    copy = shutil.copytree(trained["bagel"][0], tmp_path / "copy")
    assert differences("dit", adapters={"style": copy}) is None
    assert differences("ar") is None
    assert "lora ('' on the stage, 'style' on the front)" in differences("dit")
    assert "weights" in differences("ar", merged=[copy])
    edit_json(copy / "adapter_config.json", lora_alpha=9)
    assert "lora style" in differences("dit", adapters={"style": copy})


def test_a_stage_that_lacks_the_adapter_is_named_once(make_rig, trained):
    rig = make_rig(lora=flags(trained))
    rig.dit._model.image_expert.adapters.clear()
    error = rig.start({**PICTURE, "lora": "bagel"}).error_text()
    assert error.startswith("stage_failed: dit: it has no adapter")


def test_the_count_of_bytes_is_what_the_device_holds(make_rig, trained):
    rig = make_rig(lora=flags(trained), dtype="bfloat16")
    held = sum(adapter.nbytes for adapter in rig.dit._model.image_expert.adapters.values())
    assert adapter_bytes(open_checkpoint(rig.settings), rig.settings) == held > 0


@pytest.mark.parametrize("precision", [{}, {"dtype": "bfloat16", "quantize": "int8"}], ids=str)
def test_offloading_keeps_an_adapters_bytes(make_rig, trained, precision):
    whole, offloaded = (
        make_rig(lora=flags(trained, "bagel"), offload=on, **precision) for on in (False, True)
    )
    requests = [EDIT | {"lora": "bagel"}, EDIT]
    assert list(map(offloaded.answer, requests)) == list(map(whole.answer, requests))
