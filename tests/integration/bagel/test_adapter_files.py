"""An adapter's files are read as `peft` means them, or refused by name."""

import json
import shutil

import pytest
import torch

from tests.integration.bagel.test_checkpoint import edit_json, rewrite
from tests.integration.bagel.test_fine_tunes import LFS_POINTER
from tests.support.adapters import Trained
from triton_omni import Pipeline, SetupError
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.settings import parse_settings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODULE = "base_model.model.language_model.model.layers.1.self_attn.q_proj_moe_gen"


@pytest.fixture(scope="module")
def saved(small_checkpoint, tmp_path_factory):
    return Trained(small_checkpoint).save(tmp_path_factory.mktemp("lora"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "my adapter")


@pytest.fixture
def digests(small_checkpoint):
    def read(lora):
        checkpoint = open_checkpoint(parse_settings({"model": str(small_checkpoint), "lora": lora}))
        return {name: adapter.digest for name, adapter in checkpoint.adapters.items()}

    return read


def test_the_ways_to_name_one_adapter_agree(saved, folder, digests):
    expected = digests(f"ink={saved}")
    (folder / CONFIG).write_text((saved / CONFIG).read_text(), "utf-8-sig", newline="\r\n")
    for lora in f"ink={folder}/", f" ink = {folder / WEIGHTS}", {"ink": str(folder)}:
        assert digests(lora) == expected


def test_the_digest_follows_every_number(saved, folder, digests):
    rewrite(folder / WEIGHTS, lambda tensors: tensors[f"{MODULE}.lora_B.weight"][-1, -1].add_(1e-6))
    assert len(set(digests(f"old={saved},new={folder}").values())) == 2


def config(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


def tensors(change):
    return lambda folder: rewrite(folder / WEIGHTS, change)


def renamed(old, new):
    return tensors(lambda all_: all_.update({n.replace(old, new): all_.pop(n) for n in list(all_)}))


def nested(folder):
    (folder / "lora_adapter").mkdir()
    (folder / WEIGHTS).rename(folder / "lora_adapter" / WEIGHTS)


FAULTS = [
    (renamed("layers.1.", "layers.7."), r"layers\.7\..* binds to nothing"),
    (renamed("q_proj_moe_gen", "to_q"), "to_q.lora_A.weight binds to nothing"),
    (renamed("lora_A", "lora_down"), "but no .*lora_A"),
    (tensors(lambda all_: all_.pop(f"{MODULE}.lora_B.weight")), "but no .*lora_B.weight"),
    (tensors(lambda all_: all_.update({f"{MODULE}.scale": torch.ones(1)})), "scale binds to nothing"),
    (tensors(lambda all_: all_.update({f"{MODULE}.lora_A.weight": torch.ones(4, 9)})), "of another size"),
    (tensors(dict.clear), "is not a LoRA adapter"),
    (renamed("_moe_gen", ""), "changes the text expert .* --merge-lora"),
    (config(r=8), "rank 8, but its tensors have 4"),
    (config(lora_alpha="8"), "lora_alpha must be a number"),
    (config(use_rslora="false"), "use_rslora must be true or false"),
    (config(alpha_pattern={"(": 1}), "must map patterns to numbers"),
    (config(peft_type="LOHA"), "peft_type is 'LOHA', which is not plain LoRA"),
    (config(init_lora_weights="pissa_niter_4"), "init_lora_weights is 'pissa_niter_4'"),
    (lambda folder: (folder / CONFIG).unlink(), "write the trainer's alpha into"),
    (lambda folder: (folder / WEIGHTS).write_text(LFS_POINTER), "is a Git LFS pointer"),
    (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "is a PyTorch pickle"),
    (nested, "give a folder inside it, such as .*lora_adapter"),
]


@pytest.mark.parametrize(("damage", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named(folder, digests, damage, message):
    damage(folder)
    with pytest.raises(SetupError, match=message):
        digests(f"ink={folder}")


def test_dora_is_refused(small_checkpoint, digests, tmp_path):
    Trained(small_checkpoint, use_dora=True).save(tmp_path)
    with pytest.raises(SetupError, match=r"use_dora is .* merge_and_unload"):
        digests(f"ink={tmp_path}")
    (tmp_path / CONFIG).write_text(json.dumps({"lora_alpha": 8}))
    with pytest.raises(SetupError, match="lora_magnitude_vector binds to nothing"):
        digests(f"ink={tmp_path}")


@pytest.mark.parametrize(
    ("options", "in_a_folder", "in_a_whole_model"),
    [
        ({"modules_to_save": ["llm2vae"]}, "modules_to_save is", r"modules_to_save\S+ binds to nothing"),
        ({"init_lora_weights": "pissa"}, "is 'pissa'", "holds the model that it was trained on, whose"),
    ],
    ids=["modules_to_save", "pissa"],
)
def test_a_change_beside_the_factors_is_refused(
    options, in_a_folder, in_a_whole_model, small_checkpoint, digests, tmp_path
):
    adapter = Trained(small_checkpoint, **options)
    with pytest.raises(SetupError, match=in_a_folder):
        digests(f"ink={adapter.save(tmp_path / 'folder')}")
    with pytest.raises(SetupError, match=in_a_whole_model):
        digests(f"ink={adapter.save_whole(tmp_path / 'whole', lora_alpha=8)}")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_a_whole_model_with_one_trained_number_is_refused(dtype, small_checkpoint, saved, digests, tmp_path):
    def cast(all_):
        all_.update({n: t.float().to(getattr(torch, dtype)) for n, t in all_.items() if ".lora_" not in n})

    def train_the_last_token(all_):
        name = "base_model.model.language_model.model.embed_tokens.weight"
        all_[name] = all_[name].float()
        all_[name][-1, -1] += 1
        cast(all_)

    rewrite(file := Trained(small_checkpoint).save_whole(tmp_path / "whole", lora_alpha=8), cast)
    assert digests(f"ink={file}") == digests(f"ink={saved}")
    rewrite(file, train_the_last_token)
    with pytest.raises(SetupError, match=r"whose \S+embed_tokens.weight is not that of"):
        digests(f"ink={file}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_whole_model_may_be_cast_but_not_trained(dtype, small_checkpoint, saved, digests, tmp_path):
    file = Trained(small_checkpoint).save_whole(tmp_path / "whole", lora_alpha=8)
    rewrite(file, lambda all_: all_.update({n: t.to(dtype) for n, t in all_.items() if ".lora_" not in n}))
    assert digests(f"ink={file}") == digests(f"ink={saved}")
    rewrite(file, lambda all_: all_[f"{MODULE}.base_layer.bias"].mul_(1.05))
    with pytest.raises(SetupError, match=r"whose \S+q_proj_moe_gen.bias is not that of"):
        digests(f"ink={file}")


def test_an_anchored_pattern_holds_behind_a_compiled_models_prefix(saved, folder, digests):
    config(alpha_pattern={"^language_model.*q_proj_moe_gen": 20})(folder)
    expected = digests(f"ink={folder}")
    renamed("base_model.", "_orig_mod.base_model.")(folder)
    assert digests(f"ink={folder}") == expected != digests(f"ink={saved}")


def test_a_run_that_diverged_is_refused(small_checkpoint, folder):
    rewrite(folder / WEIGHTS, lambda all_: all_[f"{MODULE}.lora_B.weight"][0].fill_(torch.nan))
    with pytest.raises(SetupError, match="not finite"):
        Pipeline(small_checkpoint, lora=f"ink={folder}")


def test_a_wrong_flag_is_named(saved, folder, digests):
    for lora, message in [
        (str(saved), "must be NAME=PATH"),
        ("ink=", "must be NAME=PATH"),
        ([f"ink={saved}", f"ink={folder}"], "names ink more than once"),
        ("ink=/no/such/folder", "neither a folder nor a Hugging Face id"),
    ]:
        with pytest.raises(SetupError, match=message):
            digests(lora)
    with pytest.raises(SetupError, match=r"holds an adapter's tensors.* give it with --lora NAME=PATH"):
        Pipeline(saved)
    with pytest.raises(SetupError, match=r"merge_lora names .* more than once, which would double"):
        Pipeline(merge_lora=[saved, f"{saved}/"])
