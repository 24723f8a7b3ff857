"""What newer Tritons ask and say of readiness. The bundled one does neither, so `pb_utils` is a stand-in."""

import importlib
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import pytest

from tests.support.install import ROOT
from triton_omni.api.errors import Overloaded, Reason, RequestError
from triton_omni.jobs.messages import Failure
from triton_omni.rpc.control import Instruction
from triton_omni.runtime.metrics import Metrics
from triton_omni.serving.common.loaded_models import DrainMark
from triton_omni.serving.triton.backend.call_gate import CallGate


@pytest.fixture
def stand_in(monkeypatch: pytest.MonkeyPatch) -> SimpleNamespace:
    pb_utils = SimpleNamespace(TritonModelException=type("TritonModelException", (Exception,), {}))
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", pb_utils)
    monkeypatch.setattr(ours("backend.calls"), "pb_utils", pb_utils)  # it may have been imported with another
    monkeypatch.setattr(ours("backend.calls"), "gate", CallGate())
    return pb_utils


def ours(name: str) -> ModuleType:
    return importlib.import_module(f"triton_omni.serving.triton.{name}")


@pytest.mark.parametrize(
    ("words", "is_loaded"),
    [
        ("Failed for execute the inference request. Model 'v1.0_dit' is not ready.", False),
        ("Server not ready", False),
        ("Request for unknown model: 'v1.0_dit' is not found", False),
        ("Request for unknown model: 'v1.0_dit' has no available versions", False),
        ("Request for unknown model: 'v1.0_dit' version 1 is not at ready state", False),
        ("Request for unknown model: '/models::v1.0_dit' has no available versions", False),
        ("Request for unknown model: 'v1-0_dit' is not found", True),
        ("Request for unknown model: 'old_v1.0_dit' is not found", True),
        ("expected 1 inputs but got 0 inputs for model 'v1.0_dit'", True),
    ],
)
def test_both_wordings_of_not_ready_mean_not_loaded(
    stand_in: SimpleNamespace, words: str, is_loaded: bool
) -> None:
    def refuse() -> None:
        raise stand_in.TritonModelException(f"Model v1.0_dit - Error when running inference: {words}")

    stand_in.InferenceRequest = lambda **fields: SimpleNamespace(exec=refuse)
    calls = ours("backend.calls")
    assert calls.is_ready("v1.0_dit") is is_loaded
    calls.gate.note_request(owed=1)
    with pytest.raises(RequestError) as refusal:
        calls.call("v1.0_dit")
    assert (refusal.value.reason is Reason.NOT_LOADED) is not is_loaded


def test_no_model_that_a_drain_calls_can_say_that_it_is_not_ready(stand_in: SimpleNamespace) -> None:
    """Triton would refuse those calls. `bagel_stream` calls itself, to learn whether it may poll."""
    scripts = (ROOT / "model_repository").glob("*/1/model.py")
    models = {script.parts[-3]: runpy.run_path(str(script))["TritonPythonModel"] for script in scripts}
    assert [name for name, model in models.items() if hasattr(model, "is_ready")] == ["bagel_preprocess"]


def model_in(folder: Path, module: str, name: str) -> Any:
    model = getattr(ours(module), name)()
    model.draining, model.metrics = DrainMark(folder), Metrics()
    return model


@pytest.mark.parametrize("reporter", [("processing", "Preprocess"), ("health", "HealthModel")], ids=str)
def test_a_server_is_ready_until_it_is_told_to_drain(
    stand_in: SimpleNamespace, tmp_path: Path, reporter: tuple[str, str]
) -> None:
    asked, told = model_in(tmp_path, *reporter), model_in(tmp_path, "stages", "Dit")
    told._stages = {"dit": mock.Mock(busy=True)}
    told._control(Instruction())
    assert asked.is_ready() is True  # Triton takes nothing but a bool
    assert told._control(Instruction(refuse_new=Failure.of(Overloaded("shutting down")))).busy
    assert asked.is_ready() is False


def test_a_mark_that_cannot_be_written_does_not_stop_the_drain(tmp_path: Path) -> None:
    mark = DrainMark(tmp_path / "missing")
    mark.set()
    assert not mark.is_set()
