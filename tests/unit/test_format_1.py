"""What 438c2bd stored still opens, and what it offered is still there."""

import dataclasses
import inspect
import json
import sys
from types import ModuleType

import triton_omni
from tests.support import reference
from tests.support.install import ROOT
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.export.tensorrt.plan_files import Target, default_folder, read_plan
from triton_omni.export.tensorrt.profiles import Profile
from triton_omni.export.text_model import MANIFEST, write_text_model
from triton_omni.runtime.config_file import read_config_file
from triton_omni.runtime.settings import parse_settings

STORED = ROOT / "tests/stored/format_1"
FINGERPRINT = "b9d544f9b80ac725"


def test_the_config_file():
    expected = json.loads((STORED / "settings.json").read_bytes())
    settings = parse_settings(read_config_file(STORED / "config.yaml"))
    assert settings.model_dump(mode="json", include=set(expected)) == expected
    assert settings.api_key.get_secret_value() == settings.cluster_key.get_secret_value() == "example"


def test_the_fingerprint():
    assert Checkpoint(reference.CHECKPOINT).fingerprint == FINGERPRINT


def test_an_export_would_be_written_the_same_again(tmp_path):
    write_text_model(Checkpoint(reference.CHECKPOINT), tmp_path / "new", "bfloat16")
    for name in "config.json", "model.safetensors.index.json", MANIFEST:
        old, new = (json.loads((at / name).read_bytes()) for at in (STORED / "text_model", tmp_path / "new"))
        for each in old, new:  # the files' times are a checkout's own
            each["sources"] = [(size, len(times)) for size, *times in each.get("sources", [])]
        assert new == old


def test_a_plans_record_and_its_default_folder():
    target = Target("NVIDIA H100 80GB HBM3 (sm_90)", "10.14.1", "bfloat16", FINGERPRINT)
    assert read_plan(STORED / "vit.plan", target)[1] == Profile(14, 224, 980)
    assert default_folder(FINGERPRINT, "bfloat16") == ROOT / f"engines/plans/{FINGERPRINT}-bfloat16"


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


def test_every_class_that_a_rendered_repository_imports(monkeypatch):
    """A stage server's coordinator is not in the frozen repository."""
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", ModuleType("only imported"))
    namespace = {}
    exec("from triton_omni.serving.triton.steward import Steward as TritonPythonModel", namespace)
    assert callable(namespace["TritonPythonModel"].initialize)
