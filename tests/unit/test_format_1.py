"""What 438c2bd stored still opens, and what it offered is still there."""

import dataclasses
import inspect
import json
import shutil

import pytest
import torch
from click.testing import CliRunner
from xxhash import xxh3_64_hexdigest

import triton_omni
from tests.support import reference
from tests.support.edited_weights import negate_unsampled
from tests.support.install import ROOT
from triton_omni import SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.cli.server import migrate
from triton_omni.export.cache import cached_text_model
from triton_omni.export.tensorrt import plan_files
from triton_omni.export.tensorrt.plan_files import Profile, Target, read_plan
from triton_omni.export.tensorrt.running import find_tensorrt_plans
from triton_omni.export.text_model import MANIFEST
from triton_omni.serving.launcher.migration import with_migrated_repositories
from triton_omni.settings import parse_settings
from triton_omni.settings.config_file import read_config_file

STORED = ROOT / "tests/stored/format_1"
STAGE_REPOSITORY = ROOT / "tests/stored/stage_repository_1"
FINGERPRINT = "b9d544f9b80ac725"
BUILT_ON = "NVIDIA H100 80GB HBM3 (sm_90)", "10.14.1"


def test_the_config_file():
    expected = json.loads((STORED / "settings.json").read_bytes())
    settings = parse_settings(read_config_file(STORED / "config.yaml"))
    assert settings.model_dump(mode="json", include=set(expected)) == expected
    assert settings.api_key.get_secret_value() == settings.cluster_key.get_secret_value() == "example"


def test_a_cached_export_is_used_as_it_is_until_its_weights_change(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = shutil.copytree(reference.CHECKPOINT, tmp_path / "model")
    entry = tmp_path / f"triton-omni/text-models/{FINGERPRINT}-bfloat16-{xxh3_64_hexdigest(bytes(model))}"
    shutil.copytree(STORED / "text_model", entry)
    (shard := entry / "model-00001-of-00001.safetensors").write_bytes(b"a stand-in")
    manifest = json.loads((entry / MANIFEST).read_bytes())
    for source, file in zip(manifest["sources"], sorted(model.glob("*.safetensors")), strict=True):
        source[1:] = file.stat().st_mtime_ns, file.stat().st_ctime_ns  # a checkout's own
    (entry / MANIFEST).write_text(json.dumps(manifest))

    assert (cached_text_model(Checkpoint(model), "bfloat16"), shard.read_bytes()) == (entry, b"a stand-in")
    assert cached_text_model(Checkpoint(negate_unsampled(model, 1)), "bfloat16") == entry
    assert shard.read_bytes() != b"a stand-in"
    for name in "config.json", "model.safetensors.index.json":
        old, new = (json.loads((at / name).read_bytes()) for at in (STORED / "text_model", entry))
        assert new == old


def test_a_plan_is_found_in_its_default_folder_and_from_then_on_serves_one_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(plan_files, "_CHECKOUT", tmp_path)
    (folder := tmp_path / f"engines/plans/{FINGERPRINT}-bfloat16").mkdir(parents=True)
    for name in "vit.json", "vit.plan":
        shutil.copy(STORED / name, folder)

    def read(model):
        checkpoint = Checkpoint(model)
        (path,) = find_tensorrt_plans(checkpoint, parse_settings({}), torch.device("cuda")).values()
        return read_plan(path, Target(*BUILT_ON, "bfloat16", checkpoint.fingerprint))

    model = shutil.copytree(reference.CHECKPOINT, tmp_path / "model")
    assert read(model) == read(model) == ((STORED / "vit.plan").read_bytes(), Profile(14, 224, 980))
    with pytest.raises(SetupError, match=f"was built for checkpoint {FINGERPRINT}"):
        read(negate_unsampled(model, 1))


def test_a_plan_on_a_read_only_disk_opens_too_but_not_for_another_sample(monkeypatch):
    def refuse(path, _):
        raise SetupError(f"cannot write {path}: Read-only file system")

    monkeypatch.setattr(plan_files, "write_atomically", refuse)
    whole = Checkpoint(reference.CHECKPOINT).fingerprint
    assert read_plan(STORED / "vit.plan", Target(*BUILT_ON, "bfloat16", whole))[1] == Profile(14, 224, 980)
    with pytest.raises(SetupError, match=f"was built for checkpoint {FINGERPRINT}, not 0"):
        read_plan(STORED / "vit.plan", Target(*BUILT_ON, "bfloat16", f"0{whole[1:]}"))


def test_the_public_names():
    errors = ["InvalidArgument", "Overloaded", "StageFailed", "Timeout"]
    names = {"Client", "Pipeline", "RequestError", "Result", "SetupError", "Update", *errors}
    assert names <= set(triton_omni.__all__)
    assert all(inspect.isclass(getattr(triton_omni, name)) for name in names)
    assert all(issubclass(getattr(triton_omni, name), triton_omni.RequestError) for name in errors)
    assert triton_omni.__version__
    for kind, first in (triton_omni.Client, "url"), (triton_omni.Pipeline, "model"):
        assert next(iter(inspect.signature(kind).parameters)) == first
        assert [*inspect.signature(kind.generate).parameters][1:4] == ["text_input", "images", "on_update"]
    for kind, fields in [
        (triton_omni.Result, ["text", "image_bytes", "latent", "info"]),
        (triton_omni.Update, ["event", "text", "step", "steps"]),
    ]:
        assert [field.name for field in dataclasses.fields(kind)][: len(fields)] == fields


def contents(folder):
    files = [*folder.glob("*/config.pbtxt"), *folder.glob("*/1/model.py")]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def test_migrate_changes_one_script_of_a_stage_servers_repository_once(tmp_path):
    models, script = shutil.copytree(STAGE_REPOSITORY, tmp_path / "models"), "bagel_coordinator/1/model.py"
    assert CliRunner().invoke(migrate, [str(models)]).output == f"updated {models / script}\n"
    before, after = contents(STAGE_REPOSITORY), contents(models)
    assert [name for name in before if before[name] != after[name]] == [script]
    assert CliRunner().invoke(migrate, [str(models)]).output == f"nothing to update in {models}\n"
    assert contents(models) == after


@pytest.mark.parametrize("flag", ["--model-repository=", "--model-store=", "--model-repository "])
def test_serve_migrates_a_copy_of_a_repository_and_only_if_it_must(tmp_path, monkeypatch, flag):
    monkeypatch.chdir(tmp_path)
    models, migrated = (shutil.copytree(STAGE_REPOSITORY, tmp_path / name) for name in ("models", "migrated"))
    CliRunner().invoke(migrate, [str(migrated)])
    given = f"{flag}migrated {flag}{{}} --load-model=models"
    flags = with_migrated_repositories(given.format("models").split(), tmp_path)
    assert flags == given.format(copy := tmp_path / "migrated-1").split()
    assert contents(copy) == contents(migrated)
    assert contents(models) == contents(STAGE_REPOSITORY)
