"""A fine-tune's tensors are used under whatever keys its trainer's wrappers gave them, or refused by name."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.integration.bagel.test_checkpoint import LAYER, edit_json, rewrite
from tests.support.adapters import Trained
from tests.support.workload import EDIT
from triton_omni import Pipeline, SetupError
from triton_omni.bagel.files import tensor_contents
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.provenance import log_provenance
from triton_omni.export.text_model import write_text_model

EMA, VAE = "ema.safetensors", "ae.safetensors"
TRAINED = f"{LAYER}.mlp.up_proj.weight"
VIT = "vit_model.vision_model"


@pytest.fixture
def folder(small_checkpoint, tmp_path):
    folder = shutil.copytree(small_checkpoint, tmp_path / "tuned")
    rewrite(folder / EMA, lambda tensors: tensors[TRAINED].mul_(2))
    return folder


def renamed(folder, pattern, replacement, keep=""):
    """Return a file, in a folder of its own, with the tensors of `folder` whose names match `keep`."""
    tensors = {name: each for name, each in load_file(folder / EMA).items() if re.search(keep, name)}
    (file := folder / "step/model.safetensors").parent.mkdir()
    save_file({re.sub(pattern, replacement, name): each for name, each in tensors.items()}, file)
    return file


WRAPPED = {
    "activation checkpointing": (r"layers\.\d+", r"\g<0>._checkpoint_wrapped_module"),
    "FSDP": (r"^|(?<=layers\.\d\.)", "_fsdp_wrapped_module."),
    "DDP and compile": ("^", "module._orig_mod."),
    "a compiled part": ("language_model", "language_model._orig_mod"),
    "PEFT, merged": ("language_model", "language_model.base_model.model"),
    "a trainer's attribute": ("^", "model."),
    "a part on its own": (r"^language_model\.", ""),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_file_is_its_clean_twin(name, folder, small_checkpoint):
    wrapped = Checkpoint(renamed(folder, *WRAPPED[name]), small_checkpoint)
    assert wrapped.fingerprint == Checkpoint(folder).fingerprint != Checkpoint(small_checkpoint).fingerprint
    assert torch.equal(wrapped.read(TRAINED, slice(1, 3)), load_file(folder / EMA)[TRAINED][1:3])


@pytest.mark.parametrize(
    ("name", "holds", "part"),
    [
        ("experts.bin", EMA, "text expert"),
        ("model_experts.safetensors", EMA, "text expert"),
        ("llm/model.safetensors", EMA, "text expert"),
        ("vae.safetensors", VAE, "VAE"),
        ("vae/ae.safetensors", VAE, "VAE"),
        ("ae.pt", VAE, "VAE"),
    ],
)
def test_the_base_supplies_no_part_that_an_unread_file_may_hold(name, holds, part, folder, small_checkpoint):
    step = renamed(folder, "^", "", keep="vit|connector").parent
    shutil.copy(step / "model.safetensors", step / EMA)
    for harmless in "optimizer.pt", "sampler.bin", "model.pt", "pytorch_model.bin", "unpulled.safetensors":
        (step / harmless).touch()
    Trained(small_checkpoint).save_whole(step / "ink", lora_alpha=8)
    expected = Checkpoint(step, small_checkpoint).fingerprint
    (step / name).parent.mkdir(exist_ok=True)
    shutil.copy(folder / holds, step / name)
    with pytest.raises(SetupError, match=f"{name} would not be read, and the base would supply the {part}"):
        Checkpoint(step, small_checkpoint)
    assert Checkpoint(step / EMA, small_checkpoint).fingerprint == expected


def test_an_adapter_inside_the_models_folder_is_remarked_unless_it_is_used(folder, caplog):
    adapter = Trained(folder).save(folder / "lora_adapter")
    log_provenance(Checkpoint(folder, merged=[adapter]))
    assert "--merge-lora" not in caplog.text
    log_provenance(Checkpoint(folder))
    assert f"give --merge-lora {adapter}" in caplog.text


def test_a_wrapped_file_draws_merges_and_exports_as_its_twin(folder, small_checkpoint, make_rig, tmp_path):
    file, lora = (
        renamed(folder, *WRAPPED["FSDP"]),
        Trained(folder).save_whole(tmp_path / "lora", lora_alpha=8),
    )
    rig = make_rig(file, base_model=str(small_checkpoint), merge_lora=str(lora))
    assert rig.answer(EDIT) == make_rig(folder, merge_lora=str(lora)).answer(EDIT)
    exports = []
    for name, checkpoint in ("clean", Checkpoint(folder)), ("wrapped", Checkpoint(file, small_checkpoint)):
        write_text_model(checkpoint, tmp_path / name, "bfloat16")
        exports.append({each.name: each.read_bytes() for each in (tmp_path / name).iterdir()})
    assert exports[0] == exports[1]


def test_remembered_hashes_follow_the_files_own_keys(folder, small_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tensor_contents, "_REMEMBERED_FROM_BYTES", 0)
    monkeypatch.setattr(tensor_contents, "_COARSEST_CLOCK_S", 0)
    file = renamed(folder, *WRAPPED["FSDP"])
    assert {Checkpoint(file, small_checkpoint).fingerprint for _ in range(2)} == {
        Checkpoint(folder).fingerprint
    }


def test_wrapped_layers_without_the_rest_of_their_expert_are_not_replaced(folder, small_checkpoint):
    file = renamed(folder, *WRAPPED["activation checkpointing"], keep=r"\.layers\.|^vit_|^connector")
    with pytest.raises(SetupError, match=r"embed_tokens.weight is missing.* only some tensors of the text"):
        Pipeline(file, base_model=str(small_checkpoint))


def add(file, *names):
    rewrite(file, lambda tensors: tensors.update({name: torch.ones(2) for name in names}))


UNUSED = [
    (EMA, "value_head.weight"),
    (EMA, "logit_scale"),
    (EMA, f"{LAYER}.self_attn.o_proj.bias"),
    (EMA, f"{VIT}.head.probe"),
    (EMA, f"{VIT}.rope.cos_h"),
    (EMA, f"{VIT}.embeddings.position_embedding.bias"),
    (EMA, f"module.{TRAINED}"),
    (EMA, f"teacher.{TRAINED}"),
    (VAE, "quant_conv.weight"),
    (VAE, "decoder.up.0.block.7.conv1.weight"),
    (VAE, "encoder.mid.block_1.nin_shortcut.weight"),
]


@pytest.mark.parametrize(("file", "name"), UNUSED)
def test_an_unused_tensor_fails_the_start_by_name(file, name, folder):
    add(folder / file, name)
    with pytest.raises(SetupError, match=f"{file}.* '{name}'"):
        Pipeline(folder)


def test_an_unused_tensor_of_the_base_is_refused_too(folder):
    file = renamed(folder, "^", "")
    add(folder / VAE, "quant_conv.weight")
    with pytest.raises(SetupError, match=r"ae.safetensors holds 'quant_conv.weight'"):
        Checkpoint(file, folder)


def test_a_vit_layer_that_would_not_run_is_refused_and_the_advice_works(folder):
    def add_a_layer(all_):
        first = {name: each for name, each in all_.items() if "encoder.layers.0." in name}
        all_.update({name.replace(".0.", ".1."): each.clone() for name, each in first.items()})

    rewrite(folder / EMA, add_a_layer)
    with pytest.raises(SetupError, match=rf"the weights have {VIT}.encoder.layers.1; set it to 3"):
        Checkpoint(folder)
    edit_json(folder / "vit_config.json", num_hidden_layers=3)
    assert Checkpoint(folder).config.vit.layers == 2


def test_a_trainers_state_is_skipped(folder, make_rig):
    expected = make_rig(shutil.copytree(folder, folder.with_name("clean"))).answer(EDIT)
    state = f"optimizer.master.{TRAINED}", f"state.{TRAINED}.exp_avg_sq", "n_averaged", "rng_state", "step"
    add(folder / EMA, *state, f"{LAYER}.self_attn.rotary_emb.inv_freq", f"{VIT}.embeddings.position_ids")
    assert make_rig(folder).answer(EDIT) == expected


def test_a_vae_in_the_trainers_file_is_served_or_equals_the_served_one(folder, small_checkpoint):
    expected, name = Checkpoint(folder).fingerprint, "vae_model.decoder.conv_out.bias"
    inner = {f"vae_model.{key}": each for key, each in load_file(folder / VAE).items()}
    rewrite(folder / EMA, lambda all_: all_.update(inner))
    assert Checkpoint(folder).tensors["decoder.conv_out.bias"].file.name == VAE
    (folder / VAE).unlink()
    assert Checkpoint(folder).fingerprint == expected
    rewrite(folder / EMA, lambda all_: all_.update({key: each.float() for key, each in inner.items()}))
    assert Checkpoint(folder, small_checkpoint).tensors["decoder.conv_out.bias"].file.name == VAE
    rewrite(folder / EMA, lambda all_: all_[name].add_(1))
    with pytest.raises(SetupError, match=f"holds a VAE whose '{name}' is not that of .*{VAE}"):
        Checkpoint(folder, small_checkpoint)
