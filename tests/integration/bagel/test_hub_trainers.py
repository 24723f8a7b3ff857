"""Trainers' files mean the same on Hugging Face, where only their headers are known before the download."""

from transformers import Qwen2Tokenizer

from tests.integration.bagel.test_adapter_spellings import kohya, spelled
from tests.integration.bagel.test_checkpoint import rewrite
from tests.integration.bagel.test_hub_choice import EMA, hub  # noqa: F401 (a fixture)
from tests.support.adapters import Trained
from tests.support.reference import CHECKPOINT
from triton_omni.bagel.files.checkpoint import Checkpoint


def test_wrapped_keys_added_tokens_and_own_alphas(hub, tmp_path):  # noqa: F811
    peft = Trained(CHECKPOINT).save(tmp_path / "peft")
    Trained(CHECKPOINT, lora_alpha=64).save(hub.adapter)  # a neighbour, whose weights are never downloaded
    kohya()(peft, hub.adapter / "kohya.safetensors")
    spelled(header={"lora_alpha": "8"})(peft, hub.adapter / "header.safetensors")
    (hub.folder / "tokenizer.json").unlink()
    (tokenizer := Qwen2Tokenizer.from_pretrained(CHECKPOINT)).add_tokens(["<mydog>"])
    tokenizer.save_pretrained(hub.folder)
    expected = Checkpoint(hub.folder, merged=[peft, peft]).fingerprint
    rewrite(hub.folder / EMA, lambda all_: all_.update({f"module.{n}": all_.pop(n) for n in list(all_)}))
    assert hub.open(merge_lora="me/ink/kohya.safetensors,me/ink/header.safetensors") == expected, hub.log
    assert "adapter_model.safetensors" not in hub.downloaded


def test_a_pickle_is_refused_before_its_download(hub):  # noqa: F811
    (hub.folder / EMA).rename(hub.folder / "pytorch_model.bin")
    for model in "me/tuned", "me/tuned/pytorch_model.bin":
        assert hub.open(model) is None
        assert "me/tuned/pytorch_model.bin is a PyTorch pickle" in hub.log
    assert not any(path.endswith(".bin") for path in hub.asked)


def test_a_part_in_an_unread_file_is_found_without_its_download(hub):  # noqa: F811
    (hub.folder / "ae.safetensors").rename(hub.folder / "vae.safetensors")
    assert hub.open(base_model=str(CHECKPOINT)) is None
    assert "me/tuned/vae.safetensors would not be read" in hub.log
    assert "vae.safetensors" not in hub.downloaded
