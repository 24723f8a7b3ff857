"""Building and using plans, with a stand-in for TensorRT and for the GPU."""

import contextlib
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch

from build_scripts import build_plans as script
from tests.support import reference, small, tensorrt_stand_in
from triton_omni import Pipeline, SetupError
from triton_omni.api.errors import StageFailed
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.loading.loader import load
from triton_omni.bagel.loading.writer import write_random_checkpoint
from triton_omni.bagel.model.models import ImageModel
from triton_omni.export.graphs import write_graphs
from triton_omni.export.tensorrt import gpu, library, plan_files
from triton_omni.export.tensorrt.plan_files import Profile, read_profiles
from triton_omni.export.tensorrt.running import find_tensorrt_plans, use_tensorrt_plans
from triton_omni.export.vision_parts import vision_parts
from triton_omni.settings import parse_settings

CPU = torch.device("cpu")


def build(graphs, *flags):
    script.main([str(graphs), "--device=cpu", *map(str, flags)], standalone_mode=False)


def planned_model(checkpoint, folder, dtype="float32"):
    checkpoint, settings = (
        Checkpoint(checkpoint),
        parse_settings({"tensorrt_plans": str(folder), "dtype": dtype}),
    )
    model = load(ImageModel, checkpoint, CPU, getattr(torch, dtype))
    use_tensorrt_plans(model, find_tensorrt_plans(checkpoint, settings, CPU), checkpoint.fingerprint, dtype)
    return model


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt_stand_in)
    monkeypatch.setattr(gpu, "describe", lambda device: "Stand-in A (sm_90)")
    monkeypatch.setattr(gpu, "working_on", lambda device: contextlib.nullcontext(1))
    tensorrt_stand_in.executed.clear()
    return tensorrt_stand_in


@pytest.fixture(scope="module")
def small_graphs(small_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small-graphs")
    write_graphs(Checkpoint(small_checkpoint), folder, "float32")
    return folder


@pytest.fixture
def plans(stand_in, small_graphs, tmp_path):
    build(small_graphs, "--out", tmp_path / "plans")
    return tmp_path / "plans"


def test_an_edit_runs_through_all_three_plans(stand_in, plans, small_checkpoint, small_pipeline):
    inputs = {"images": [small.noise_image()], "seed": 3, "num_inference_steps": 4, "return_latent": True}
    with Pipeline(small_checkpoint, dtype="float32", tensorrt_plans=str(plans)) as pipeline:
        stand_in.executed.clear()
        actual = pipeline.generate("make it blue", **inputs)
    assert sorted(stand_in.executed) == [(1, 3, 42, 70), (1, 3, 48, 64), (1, 16, 6, 8)]
    expected = small_pipeline.generate("make it blue", **inputs)
    assert np.linalg.norm(actual.latent - expected.latent) < 1e-4 * np.linalg.norm(expected.latent)
    assert np.abs(np.asarray(actual.image, int) - np.asarray(expected.image, int)).max() <= 1


def test_the_pytorch_weights_are_let_go(plans, small_checkpoint):
    model = planned_model(small_checkpoint, plans)
    assert sum(weight.numel() for part in (model.vit, model.vae) for weight in part.parameters()) == 0


def test_bfloat16_plans_pass_their_check_and_only_they_may_use_tf32(
    stand_in, plans, small_checkpoint, tmp_path
):
    write_graphs(Checkpoint(small_checkpoint), tmp_path, "bfloat16")
    build(tmp_path, "--out", tmp_path)
    model = planned_model(small_checkpoint, tmp_path, "bfloat16")
    assert model.vit(torch.zeros(1, 3, 14, 28, dtype=torch.bfloat16)).dtype == torch.bfloat16
    tf32 = [pickle.loads((folder / "vit.plan").read_bytes())["tf32"] for folder in (plans, tmp_path)]
    assert tf32 == [False, True]


def test_a_small_picture_takes_less_scratch_memory_than_a_large_one(stand_in, plans):
    engine, scratch = library.Engine("vit.plan", (plans / "vit.plan").read_bytes(), CPU), []
    for side in (14, 28):
        engine.run(torch.zeros(1, 3, side, side))
        scratch.append(engine._context._scratch)
    assert scratch[0] < scratch[1]


def test_a_tensorrt_without_that_feature_still_builds(stand_in, small_graphs, monkeypatch):
    monkeypatch.setattr(stand_in, "PreviewFeature", object())
    plan = library.build(small_graphs / "vit.onnx", [(1, 3, 14, 14)] * 3, CPU, tf32=False)
    assert not pickle.loads(plan)["resizes"]


@pytest.mark.parametrize(("shape", "by_plan"), [((28, 42), True), ((14, 42), False), ((28, 56), False)])
def test_a_size_outside_a_narrow_profile_runs_in_pytorch(
    stand_in, small_graphs, small_checkpoint, tmp_path, shape, by_plan
):
    (tmp_path / "narrow.yaml").write_text("vit: {smallest: 28, usual: 28, largest: 42}")
    build(small_graphs, "--out", tmp_path, "--profiles", tmp_path / "narrow.yaml")
    model = planned_model(small_checkpoint, tmp_path)
    plain = load(ImageModel, Checkpoint(small_checkpoint), CPU, torch.float32)
    stand_in.executed.clear()
    pixels = torch.linspace(-1, 1, 3 * shape[0] * shape[1]).view(1, *shape, 3).permute(0, 3, 1, 2)
    torch.testing.assert_close(model.vit(pixels), plain.vit(pixels), atol=1e-4, rtol=0)
    assert bool(stand_in.executed) == by_plan


def test_a_size_that_nothing_can_run_is_an_error(plans, small_checkpoint):
    too_large = torch.zeros(1, 3, 14, 84)
    with pytest.raises(StageFailed, match=r"\[14, 84\] is outside"):
        planned_model(small_checkpoint, plans).vit(too_large)
    engine = library.Engine("vit.plan", (plans / "vit.plan").read_bytes(), CPU)
    engine.run(torch.zeros(1, 3, 14, 14))
    with pytest.raises(StageFailed, match=r"vit\.plan does not take the shape \[1, 3, 14, 84\]"):
        engine.run(too_large)


def test_a_plan_for_another_gpu_is_refused(plans, small_checkpoint, monkeypatch):
    monkeypatch.setattr(gpu, "describe", lambda device: "Stand-in B (sm_80)")
    with pytest.raises(
        SetupError, match=r"vae_encoder\.plan was built for GPU Stand-in A .*, not Stand-in B"
    ):
        planned_model(small_checkpoint, plans)


def test_a_plan_for_another_version_is_refused(stand_in, plans, small_checkpoint, monkeypatch):
    monkeypatch.setattr(stand_in, "__version__", "11.0.0.1")
    with pytest.raises(SetupError, match=r"built for TensorRT 10\.14\.1\.48, not 11\.0\.0\.1;"):
        planned_model(small_checkpoint, plans)


def test_a_plan_for_another_dtype_is_refused(plans, small_checkpoint):
    with pytest.raises(SetupError, match="built for dtype float32, not bfloat16;"):
        planned_model(small_checkpoint, plans, "bfloat16")


def test_a_plan_for_other_weights_of_the_same_shape_is_refused(plans, small_checkpoint, tmp_path):
    write_random_checkpoint(tmp_path, small.CONFIG, reference.CHECKPOINT / "tokenizer.json", seed=1)
    old, new = (Checkpoint(folder).fingerprint for folder in (small_checkpoint, tmp_path))
    with pytest.raises(SetupError, match=f"built for checkpoint {old}, not {new}; run `triton-omni export`"):
        planned_model(tmp_path, plans)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("vit.plan", b"cut short", r"vit\.plan is damaged"),
        ("vit.json", b"{}", r"vit\.json is damaged"),
        ("vit.json", None, r"cannot read .*vit\.json"),
    ],
)
def test_damaged_files_are_named(plans, small_checkpoint, file, content, message):
    (plans / file).unlink()
    if content:
        (plans / file).write_bytes(content)
    with pytest.raises(SetupError, match=message):
        planned_model(small_checkpoint, plans)


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_plan_that_computes_something_else_is_refused(
    stand_in, small_graphs, small_checkpoint, tmp_path, factor
):
    shutil.copytree(small_graphs, tmp_path, dirs_exist_ok=True)
    weights = tmp_path / "vae_decoder.onnx.data"
    (np.fromfile(weights, np.float32) * factor).tofile(weights)
    build(tmp_path, "--out", tmp_path)
    with pytest.raises(SetupError, match=r"vae_decoder\.plan differs from PyTorch"):
        planned_model(small_checkpoint, tmp_path)


def test_plans_in_the_default_folder_are_found_for_their_model_on_a_gpu(
    stand_in, small_graphs, small_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan_files, "_CHECKOUT", tmp_path)
    build(small_graphs)
    checkpoint, settings = Checkpoint(small_checkpoint), parse_settings({"dtype": "float32"})
    cuda = torch.device("cuda", 0)
    assert len(find_tensorrt_plans(checkpoint, settings, cuda)) == 3
    assert not find_tensorrt_plans(checkpoint, settings, CPU)
    assert not find_tensorrt_plans(checkpoint, parse_settings({}), cuda)
    assert not find_tensorrt_plans(Checkpoint(reference.CHECKPOINT), settings, cuda)


def test_offloading_on_a_gpu_leaves_out_the_vits_plan(plans, small_checkpoint):
    settings = parse_settings({"tensorrt_plans": str(plans), "offload": "true"})
    found = find_tensorrt_plans(Checkpoint(small_checkpoint), settings, torch.device("cuda"))
    assert {part.name for part in found} == {"vae_encoder", "vae_decoder"}


def test_a_named_folder_is_never_ignored(plans, small_checkpoint, tmp_path, monkeypatch):
    with pytest.raises(SetupError, match=r"holds none of vae_encoder\.plan"):
        planned_model(small_checkpoint, tmp_path)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(SetupError, match="need the tensorrt package"):
        planned_model(small_checkpoint, plans)
    monkeypatch.undo()
    with pytest.raises(SetupError, match="need a GPU, but the device is cpu"):
        planned_model(small_checkpoint, plans)


def test_a_graph_that_cannot_be_parsed_leaves_no_plan(stand_in, small_graphs, tmp_path):
    shutil.copytree(small_graphs, tmp_path, dirs_exist_ok=True)
    (tmp_path / "vae_encoder.onnx.data").unlink()
    with pytest.raises(SetupError, match=r"TensorRT cannot read .*vae_encoder\.onnx: ."):
        build(tmp_path, "--out", tmp_path / "plans")
    assert list((tmp_path / "plans").iterdir()) == []


def test_the_shipped_profiles_cover_every_size_of_the_real_model():
    profiles = read_profiles(script._PROFILES)
    real_sized = vision_parts(Checkpoint(reference.CHECKPOINT).config)  # its position tables are BAGEL-7B's
    fitted = [profiles[part.name].fitted_to(part) for part in real_sized]
    assert fitted == [Profile(16, 1024, 1024), Profile(2, 128, 128), Profile(14, 980, 980)]


@pytest.mark.parametrize("text", ["vit: {smallest: 28, usual: 14, largest: 42}", "vit: {min: 1}", "[", ""])
def test_bad_profiles_are_refused(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(SetupError, match=r"bad\.yaml: "):
        read_profiles(tmp_path / "bad.yaml")
