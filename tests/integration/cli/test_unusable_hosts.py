"""A host that cannot run the model is told so before any download, and never gets its CPU unasked."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

from tests.support.driver_stand_in import with_driver
from tests.support.hub import stand_in_hub
from tests.support.reference import CHECKPOINT
from tests.support.server import free_port_flags, run_command
from triton_omni import SetupError
from triton_omni.bagel.loading.loader import choose_device
from triton_omni.device import driver
from triton_omni.pipeline.memory.devices import Devices
from triton_omni.settings import parse_settings
from triton_omni.tools.doctor.examination import examine
from triton_omni.tools.doctor.findings import Verdict

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in would hide a real driver")

MODEL = "someone/bagel"
OLD_DRIVER = f"this host has a GPU, with a driver for CUDA 12.8, but PyTorch {torch.__version__} "
RESOLVE = """
import sys
from triton_omni.settings import parse_settings
from triton_omni.serving.launcher.repository import resolve
resolve(parse_settings(dict(pair.split("=") for pair in sys.argv[1:])))
"""


@pytest.fixture
def hub(tmp_path):
    """An environment for it. Afterwards, no weights may have reached the cache."""
    with stand_in_hub(MODEL, CHECKPOINT, tmp_path / "cache") as (environment, _):
        yield environment
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def python(environment, *arguments):
    command = [sys.executable, "-c", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200, check=False)


def serve(environment, *flags):
    return run_command("serve", *free_port_flags(), "--model", MODEL, *flags, env=environment)


def test_a_gpu_that_torch_cannot_use_stops_serve(hub, tmp_path):
    done = serve(hub | with_driver(tmp_path))
    line = done.stderr.splitlines()[-1]
    assert (done.returncode, OLD_DRIVER in line) == (1, True)
    assert line.endswith("or give --device cpu to run on the CPU")


def test_and_a_pipeline(hub, tmp_path):
    done = python(hub | with_driver(tmp_path), f"from triton_omni import Pipeline; Pipeline({MODEL!r})")
    assert f"SetupError: {OLD_DRIVER}" in done.stderr


def test_and_it_is_broken_for_doctor(hub, tmp_path):
    done = run_command("doctor", "--model", MODEL, env=hub | with_driver(tmp_path))
    assert (done.returncode, done.stderr) == (1, "triton-omni: error: broken: GPUs\n")
    assert OLD_DRIVER in done.stdout.splitlines()[-1]


def test_a_model_that_cannot_fit_is_not_downloaded(hub):
    assert "cpu has 1.0 MB, and the model needs" in serve(hub, "--device-memory", "1MB").stderr


@pytest.mark.parametrize(
    ("status", "values", "cause"),
    [
        (803, [], "driver fails with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH; check nvidia-smi"),
        (999, [], "driver fails with error 999"),
        (34, [], "this container is for a GPU, but has no driver"),
        (100, [], None),  # as with an empty CUDA_VISIBLE_DEVICES
        (803, ["device=cpu"], None),
        (0, ["device=cpu"], None),
    ],
)
def test_only_a_gpu_that_is_absent_or_unwanted_leads_to_the_cpu(tmp_path, status, values, cause):
    done = python(
        {**os.environ, **with_driver(tmp_path, status), "NVIDIA_VISIBLE_DEVICES": "all"}, RESOLVE, *values
    )
    assert cause in done.stderr if cause else done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        ("13.2", "needs CUDA 13.2; update the driver, install a torch for CUDA 12, or"),
        (None, "was built without CUDA; install a torch for CUDA 12, or"),
        ("12.6", "for CUDA 12.6 sees none; check nvidia-smi"),
    ],
)
def test_a_stage_that_no_launcher_planned_names_both_versions_too(monkeypatch, build, advice):
    monkeypatch.setattr(driver, "_ask_driver", lambda: driver._Driver(1, (12, 8)))
    monkeypatch.setattr(torch.version, "cuda", build)
    with pytest.raises(SetupError) as refusal:
        choose_device(None)
    assert str(refusal.value).startswith(OLD_DRIVER + advice)
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("card", "visible", "values", "refused"),
    [
        (("0x10de", "0x030200"), None, {"model": MODEL}, True),
        (("0x10de", "0x030000"), "3", {"model": MODEL}, True),
        (("0x10de", "0x030200"), "", {"model": MODEL}, False),
        (("0x10de", "0x030200"), None, {"model": MODEL, "device": "cpu"}, False),
        (("0x10de", "0x030200"), None, {}, False),
        (("0x10de", "0x040300"), None, {"model": MODEL}, False),  # a sound chip
        (("0x8086", "0x030000"), None, {"model": MODEL}, False),
    ],
)
def test_a_card_that_no_driver_offers_stops_any_model_but_the_demo(
    tmp_path, monkeypatch, card, visible, values, refused
):
    (device := tmp_path / "0000:01:00.0").mkdir()
    for name, value in zip(("vendor", "class"), card, strict=True):
        (device / name).write_text(f"{value}\n")
    monkeypatch.setattr(driver, "_PCI_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(SetupError, match="but no driver offers it") if refused else nullcontext():
        assert Devices.of_this_host(parse_settings(values)).ar == "cpu"


def test_a_plan_for_another_machine_needs_no_gpu_here(monkeypatch):
    monkeypatch.setattr(driver, "_ask_driver", lambda: driver._Driver(fault="it is broken"))
    found = {
        each.subject: each.verdict
        for each in examine(parse_settings({"device_memory": "24GB"}), requests=False)
    }
    assert (found["GPUs"], found["BAGEL-7B's plan"]) == (Verdict.WARNING, Verdict.OK)
