"""Which files of a Hugging Face repository are downloaded, and what is known before any is."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.integration.bagel.test_checkpoint import rewrite, shard
from tests.integration.bagel.test_fine_tunes import VIT, WEIGHT, adding, step_folder
from tests.support.adapters import Trained
from tests.support.hub import stand_in_hub
from tests.support.reference import CHECKPOINT
from triton_omni.bagel.files.checkpoint import Checkpoint

# The library reads its environment as it is imported.
_OPEN = """
import json, pickle, sys
from triton_omni.api.errors import SetupError
from triton_omni.bagel.files import hub
from triton_omni.settings import parse_settings

settings = parse_settings(json.loads(sys.argv[2]))
def end_with(found):
    sys.stdout.buffer.write(pickle.dumps(found))
    sys.exit()

def outline(found):
    end_with((found.config, {name: each.factors for name, each in found.adapters.items()}))

try:
    local = hub.with_local_paths(settings, outline if sys.argv[1] == "outline" else None)
    end_with(hub.open_checkpoint(local).fingerprint)
except SetupError as error:
    sys.exit(str(error))
"""
EMA, VAE = "ema.safetensors", "ae.safetensors"


class Hub:
    """The stand-in, with `folder` as `me/tuned` and `adapter` as `me/ink`."""

    def __init__(self, folder, adapter, environment, asked):
        self.folder, self.adapter, self.environment, self.asked, self.log = (
            folder,
            adapter,
            environment,
            asked,
            "",
        )

    def open(self, model="me/tuned", how="open", **settings):
        """None, if it was refused."""
        command = [sys.executable, "-c", _OPEN, how, json.dumps({"model": model, **settings})]
        done = subprocess.run(command, env=self.environment, capture_output=True, timeout=120, check=False)
        self.log = done.stderr.decode()
        assert "Traceback" not in self.log, self.log
        return None if done.returncode else pickle.loads(done.stdout)

    @property
    def downloaded(self):
        return {path.split("/", 5)[5] for path in self.asked if path.endswith(".safetensors")}


@pytest.fixture
def hub(tmp_path):
    folder, adapter = shutil.copytree(CHECKPOINT, tmp_path / "tuned"), tmp_path / "ink"
    others = {"me/tuned": folder, "me/ink": adapter}
    with stand_in_hub("someone/bagel", CHECKPOINT, tmp_path / "cache", others) as served:
        yield Hub(folder, adapter, *served)


@pytest.fixture(scope="module")
def original():
    return Checkpoint(CHECKPOINT).fingerprint


def test_an_outline_has_the_sizes_and_adapters_and_costs_no_weights(hub):
    shutil.rmtree(hub.folder)
    step_folder(hub.folder, VIT)
    Trained(CHECKPOINT).save(hub.adapter)
    whole = Checkpoint(CHECKPOINT, adapters={"ink": hub.adapter})
    found = hub.open(how="outline", base_model="someone/bagel", lora="ink=me/ink")
    assert found == (whole.config, {"ink": whole.adapters["ink"].factors})
    assert hub.downloaded == set()


def test_only_what_a_folder_would_serve_is_downloaded(hub, original):
    shutil.copytree(CHECKPOINT, hub.folder / "int8")
    shutil.copy(hub.folder / EMA, hub.folder / "model.safetensors")
    assert hub.open() == original
    assert hub.downloaded == {EMA, VAE}
    assert not any("/int8/" in path for path in hub.asked)
    assert "not model.safetensors; to choose that, give --model me/tuned/model.safetensors" in hub.log


@pytest.mark.parametrize("with_index", [True, False])
def test_shards_are_downloaded_together(hub, with_index):
    shard(hub.folder, with_index)
    expected = Checkpoint(hub.folder).fingerprint
    shards = {path.name for path in hub.folder.glob("model-*")}
    if with_index:
        shutil.copy(CHECKPOINT / EMA, hub.folder / "whole.safetensors")
    assert hub.open() == expected
    assert hub.downloaded == {*shards, VAE}


def test_an_ambiguous_set_is_refused_before_any_download_and_the_advice_works(hub, original):
    whole = (hub.folder / EMA).rename(hub.folder / "model_bf16.safetensors")
    quantised = {name: each.to(torch.int8) for name, each in load_file(whole).items()}
    save_file(quantised, hub.folder / "model_int8.safetensors")
    assert (hub.open(), hub.downloaded) == (None, set())
    assert "me/tuned: both model_bf16.safetensors and model_int8.safetensors hold" in hub.log
    assert hub.open(hub.log.split("--model ")[-1].strip()) == original
    assert hub.downloaded == {whole.name, VAE}


def test_a_folder_in_a_repository_is_named_and_can_be_given(hub, original):
    shutil.rmtree(hub.folder)
    shutil.copytree(CHECKPOINT, hub.folder / "step [2]")
    assert (hub.open(), hub.downloaded) == (None, set())
    assert hub.log.endswith("give a folder inside it, such as me/tuned/step [2]\n")
    assert hub.open("me/tuned/step [2]") == original


@pytest.mark.parametrize(
    ("change", "model", "message"),
    [
        (adding(f"{WEIGHT}.SCB", weight=torch.int8), "me/tuned", "me/tuned is quantised with bitsandbytes"),
        (lambda folder: (folder / EMA).rename(folder / "q4.gguf"), "me/tuned", "quantised with GGUF"),
        (lambda folder: (folder / EMA).write_text("?"), "me/tuned", f"me/tuned/{EMA} cannot be had"),
        (lambda _: None, "me/tuned/typo.safetensors", "me/tuned has no typo.safetensors"),
    ],
    ids=["int8", "gguf", "no header", "no such file"],
)
def test_what_cannot_be_served_costs_no_weights(hub, change, model, message):
    change(hub.folder)
    assert (hub.open(model), hub.downloaded) == (None, set())
    assert message in hub.log


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/0001000").mkdir(parents=True)
    for path in "runs/0001000/typo.safetensors", "runs/typo.safetensors":
        assert (hub.open(path), hub.asked) == (None, [])
        assert "there is no such file" in hub.log


def test_of_an_adapters_repository_only_the_adapter_is_downloaded(hub):
    Trained(CHECKPOINT).save(hub.adapter)
    Trained(CHECKPOINT).save(hub.adapter / "checkpoint-500")
    expected = Checkpoint(CHECKPOINT, merged=[hub.adapter]).fingerprint
    assert hub.open(str(CHECKPOINT), merge_lora="me/ink") == expected
    assert hub.downloaded == {"adapter_model.safetensors"}


def test_an_adapter_that_holds_its_model_is_compared_with_it_after_the_download(hub):
    file = Trained(CHECKPOINT).save_whole(hub.adapter, lora_alpha=8)
    assert hub.open(lora=f"ink={file}")
    shutil.rmtree(hub.environment["HF_HOME"])
    rewrite(file, lambda all_: [each.add_(1) for name, each in all_.items() if "embed_tokens" in name])
    assert hub.open(lora=f"ink={file}") is None
    assert "embed_tokens.weight is not that of" in hub.log


@pytest.mark.parametrize("outage", ["offline", "gone"])
def test_without_the_hub_the_choice_is_the_same(hub, original, outage):
    shutil.copy(hub.folder / EMA, hub.folder / "model.safetensors")
    assert hub.open("me/tuned/model.safetensors") == original
    if outage == "offline":
        hub.environment["HF_HUB_OFFLINE"] = "1"
    else:
        shutil.rmtree(hub.folder)
    assert hub.open("me/tuned/model.safetensors") == original
    assert hub.open() is None  # and not the file that happens to be cached
    assert f"me/tuned/{EMA} cannot be had" in hub.log


def test_a_cache_that_another_program_filled_works_offline(hub, original):
    fill = "import huggingface_hub; huggingface_hub.snapshot_download('me/tuned')"
    subprocess.run([sys.executable, "-c", fill], env=hub.environment, check=True, timeout=120)
    hub.environment["HF_HUB_OFFLINE"] = "1"
    assert hub.open() == original


def test_a_new_commit_whose_download_is_refused_leaves_the_cached_one_for_offline_starts(
    hub, original, monkeypatch
):
    assert hub.open() == original
    monkeypatch.setattr("tests.support.hub.COMMIT", "b" * 40)
    assert hub.open(how="outline") not in (None, original)
    hub.environment["HF_HUB_OFFLINE"] = "1"
    assert hub.open() == original
