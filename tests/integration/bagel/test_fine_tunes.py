"""Fine-tunes as trainers and publishers leave them. Other formats are stand-ins with their names."""

import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.integration.bagel.test_checkpoint import LAYER, edit_json, rewrite, shard
from tests.support import reference
from tests.support.workload import EDIT
from triton_omni import Pipeline, SetupError
from triton_omni.bagel.files import hub
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.settings import parse_settings
from triton_omni.tools.doctor.examination import examine
from triton_omni.tools.doctor.findings import Finding, Verdict

BASE = reference.CHECKPOINT
WEIGHT = f"{LAYER}.mlp.up_proj"
VIT = ("vit_", "connector.")
IMAGE_EXPERT = ("moe_gen", "llm2vae", "vae2llm", "time_embedder", "latent_pos_embed")
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 29214685336\n"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(BASE, tmp_path / "my fine-tune")


@pytest.fixture
def opened(caplog):
    """Return the checkpoint, and what the log says of it."""

    def open_model(model, **settings):
        caplog.clear()
        with caplog.at_level(logging.INFO, "triton_omni"):
            checkpoint = hub.open_checkpoint(parse_settings({"model": str(model), **settings}))
        return checkpoint, "\n".join(caplog.messages)

    return open_model


def step_folder(folder, without=(), base=BASE):
    """As the authors' trainer writes it: two float32 files, and nothing else that a server reads."""
    folder.mkdir(parents=True)
    tensors = load_file(base / "ema.safetensors")
    kept = {name: each.float() for name, each in tensors.items() if not any(x in name for x in without)}
    save_file(kept, folder / "ema.safetensors")
    save_file(kept | {f"{WEIGHT}.weight": 2 * kept[f"{WEIGHT}.weight"]}, folder / "model.safetensors")
    (folder / "optimizer.00000-of-00008.pt").touch()
    return folder


@pytest.mark.parametrize(
    ("without", "from_the_base"),
    [((), "VAE"), (VIT, "ViT"), (IMAGE_EXPERT, "image expert, latent projections")],
    ids=["whole", "text to image", "understanding"],
)
def test_the_base_supplies_what_a_trainers_folder_lacks(
    without, from_the_base, small_checkpoint, make_rig, uncached, opened, tmp_path
):
    step = step_folder(tmp_path / "0001000", without, small_checkpoint)
    _, log = opened(step, base_model=str(small_checkpoint))
    assert f"; {from_the_base} from {small_checkpoint}/" in log
    assert f"llm_config.json, vit_config.json, tokenizer.json from {small_checkpoint}" in log
    assert log.startswith("text expert")
    assert make_rig(step, base_model=str(small_checkpoint)).answer(EDIT) == uncached(EDIT)


def test_the_ema_is_served_and_the_log_says_how_to_choose_the_other(opened, tmp_path):
    step = step_folder(tmp_path / "0001000")
    ema, log = opened(step, base_model=str(BASE))
    assert f"not model.safetensors; to choose that, give --model {step}/model.safetensors" in log
    other, _ = opened(step / "model.safetensors", base_model=str(BASE))
    assert torch.equal(other.read(f"{WEIGHT}.weight"), 2 * ema.read(f"{WEIGHT}.weight"))


def test_the_models_own_files_come_before_the_bases(folder, opened):
    edit_json(folder / "llm_config.json", rope_theta=5)
    checkpoint, _ = opened(folder, base_model=str(BASE))
    assert checkpoint.config.transformer.rope_theta == 5
    assert {tensor.file.parent for tensor in checkpoint.tensors.values()} == {folder}


def test_the_same_weights_have_one_fingerprint_however_they_are_given(folder, opened, tmp_path):
    (tmp_path / "RecA").mkdir()
    alone = shutil.copy(folder / "ema.safetensors", tmp_path / "RecA/model_bf16.safetensors")
    found = [opened(folder), opened(folder / "ema.safetensors"), opened(alone, base_model=str(BASE))]
    assert {checkpoint.fingerprint for checkpoint, _ in found} == {Checkpoint(BASE).fingerprint}


def test_a_file_in_a_hub_snapshot_finds_its_neighbours(folder, opened, tmp_path):
    (folder / "ema.safetensors").rename(tmp_path / "blob")
    (folder / "model.safetensors").symlink_to("../blob")
    assert opened(folder / "model.safetensors")[0].fingerprint == Checkpoint(BASE).fingerprint


def test_what_is_lacking_is_named_before_any_weight_is_read_and_by_the_doctor(folder, tmp_path, monkeypatch):
    monkeypatch.delattr(Checkpoint, "read")
    half = step_folder(tmp_path / "half", ["layers.1.mlp_moe_gen"])
    none = step_folder(tmp_path / "none", ["moe_gen"])
    missing = rf"{LAYER}\.mlp_moe_gen\.gate_proj\.weight is missing.* only some tensors of the image expert"
    shutil.copy(half / "ema.safetensors", folder)
    understanding = shutil.copy(none / "ema.safetensors", folder / "understanding.safetensors")
    for model, base, message in [
        (half, BASE, f"^{half}: {missing}"),
        (none, folder, f"^{folder}: {missing}"),
        (understanding, None, "understanding.safetensors has no image expert; give --base-model"),
    ]:
        with pytest.raises(SetupError, match=message) as refusal:
            Pipeline(model, base_model=base)
        settings = parse_settings({"model": model, "base_model": base, "device_memory": "24GB"})
        assert Finding("model", str(refusal.value), Verdict.BROKEN) in examine(settings, requests=False)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_plain_cast_to_fp8_is_its_numbers(dtype, small_checkpoint, make_rig, tmp_path):
    cast = {name: each.to(dtype) for name, each in load_file(small_checkpoint / "ema.safetensors").items()}
    save_file(cast, tmp_path / "ema-FP8.safetensors")
    save_file({name: each.float() for name, each in cast.items()}, tmp_path / "widened.safetensors")
    found, expected = (
        make_rig(tmp_path / f"{name}.safetensors", base_model=str(small_checkpoint)).answer(EDIT)
        for name in ("ema-FP8", "widened")
    )
    assert found == expected


def adding(*names, weight=None):
    def change(tensors):
        tensors.update({name: torch.zeros(1) for name in names})
        if weight:
            tensors[f"{WEIGHT}.weight"] = tensors[f"{WEIGHT}.weight"].to(weight)

    return lambda folder: rewrite(folder / "ema.safetensors", change)


def replacing_the_weights(name):
    return lambda folder: (folder / "ema.safetensors").replace(folder / name)


def dfloat11_in_a_subfolder(folder):
    (folder / "ema.safetensors").unlink()
    edit_json(folder / "config.json", dfloat11_config={"version": "0.2.0"})


def another_model(folder):
    (folder / "llm_config.json").unlink()
    edit_json(folder / "config.json", model_type="janus")


def dangling(folder):
    for path in list(folder.iterdir()):
        path.unlink()
        path.symlink_to(f"../../blobs/{len(path.name)}")


def as_a_cache_entry(folder):
    shutil.rmtree(folder)
    shutil.copytree(BASE, folder / "snapshots/abc")


def as_a_trainers(*without):
    return lambda folder: (shutil.rmtree(folder), step_folder(folder, without))


def as_a_trainers_run(folder):
    shutil.rmtree(folder)
    for step in "0000500", "0001000":
        step_folder(folder / step)


def without_a_vit(folder):
    rewrite(folder / "ema.safetensors", lambda all_: [all_.pop(n) for n in list(all_) if n.startswith(VIT)])


def two_full_files(folder):
    shutil.copy(replacing_the_weights("model.safetensors")(folder), folder / "model_bf16.safetensors")


WAY_OUT = ".*the original weights with --quantize"
REFUSALS = [
    (adding(f"{WEIGHT}.weight.absmax", f"{WEIGHT}.weight.quant_state.bitsandbytes__nf4"), f"NF4{WAY_OUT}"),
    (adding(f"{WEIGHT}.SCB", weight=torch.int8), f"bitsandbytes INT8{WAY_OUT}"),
    (adding(f"{LAYER}.encoded_exponent", f"{LAYER}.sign_mantissa"), f"with DFloat11{WAY_OUT}"),
    (dfloat11_in_a_subfolder, f"DFloat11{WAY_OUT}"),
    (adding(f"{WEIGHT}.qweight", f"{WEIGHT}.qzeros", f"{WEIGHT}.scales"), f"AutoRound{WAY_OUT}"),
    (adding(f"{WEIGHT}.weight_scale", weight=torch.float8_e4m3fn), f"quantised with scales{WAY_OUT}"),
    (replacing_the_weights("bagel-Q4_0.gguf"), f"GGUF{WAY_OUT}"),
    (lambda folder: edit_json(folder / "config.json", model_type="neo_chat"), "is a SenseNova-U1 model"),
    (lambda folder: edit_json(folder / "llm_config.json", model_type="qwen2_5_vl"), "is a Lance"),
    (another_model, "is a 'janus' model"),
    (adding(f"{WEIGHT}.lora_A.weight"), "holds an adapter's tensors.*--merge-lora"),
    (lambda folder: (folder / "ema.safetensors").write_text(LFS_POINTER), "ema.safetensors is a Git LFS"),
    (lambda folder: (folder / "ae.safetensors").write_text(LFS_POINTER), "ae.safetensors is a Git LFS"),
    (dangling, "is a dangling link to ../../blobs"),
    (as_a_cache_entry, "an entry of the Hugging Face cache; give its id .* such as .*/snapshots/abc"),
    (without_a_vit, "has no ViT; give --base-model"),
    (as_a_trainers(*VIT), "has no ViT, no ae.safetensors, no llm_config.json, no vit_config.json; give"),
    (as_a_trainers_run, "give a folder inside it, such as .*/0001000"),
    (two_full_files, "both model.safetensors and model_bf16.safetensors hold .* as in --model"),
]


@pytest.mark.parametrize(("change", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_refusal_names_the_cause(folder, opened, change, message):
    change(folder)
    with pytest.raises(SetupError, match=message):
        opened(folder)


def test_a_wrong_file_or_base_is_named(folder, opened, tmp_path):
    shard(folder)
    (tmp_path / "bagel.gguf").touch()
    step = step_folder(tmp_path / "step", VIT)
    for model, settings, message in [
        (folder / "model-00001-of-00003.safetensors", {}, "one shard of several"),
        (folder / "ae.safetensors", {}, "has no text expert"),
        (folder / "llm_config.json", {}, "neither a folder nor a .safetensors file"),
        (folder / "typo.safetensors", {}, "there is no such file"),
        (tmp_path / "bagel.gguf", {}, "GGUF"),
        (step, {"base_model": str(step)}, "has no ViT.*, nor has its base"),
        (step, {"base_model": str(BASE / "ema.safetensors")}, "is a file; give the folder"),
    ]:
        with pytest.raises(SetupError, match=message):
            opened(model, **settings)
    with pytest.raises(SetupError, match="there is no --model"):
        Pipeline(base_model=str(BASE))
