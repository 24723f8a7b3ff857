"""What NVIDIA's own packages can check without a GPU. No plan is executed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import reference
from tests.support.install import ROOT
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.export.tensorrt.plan_files import Profile, Target, read_plan

PACKAGES = ROOT / ".venv/tensorrt"
DTYPES = ("float32", "bfloat16")
PROFILES = {
    "vae_encoder": Profile(16, 1024, 1024),
    "vae_decoder": Profile(2, 128, 128),
    "vit": Profile(14, 980, 980),
}
# The bindings do not import unless some library defines these.
ENTRY_POINTS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
    createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry
    getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins"""
# Those that `library.py` makes only on a condition, and the last of each of its two jobs.
CALLS = {"get_error", "set_preview_feature", "clear_flag", "build_serialized_network", "execute_async_v3"}


def require(present: object, reason: str) -> None:
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def run_with(packages: str, module: str, *arguments: Path, **variables: str) -> tuple[str, str]:
    require((PACKAGES / ".ready").exists(), "TensorRT's packages are missing: run `make tensorrt-setup`")
    done = subprocess.run(
        [sys.executable, "-m", f"{__package__}.{module}", *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(PACKAGES / packages), **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, done.stderr


def test_tensorrt_rtx_builds_all_six_plans_and_names_a_graph_that_it_cannot_read(
    graphs: Path, tmp_path: Path
) -> None:
    shutil.copytree(graphs, tmp_path, dirs_exist_ok=True)
    broken = shutil.copytree(graphs / "float32", tmp_path / "broken")
    (broken / "vae_encoder.onnx.data").unlink()
    output, log = run_with("rtx", "rtx_build", *(tmp_path / dtype for dtype in DTYPES), broken)

    fingerprint = Checkpoint(reference.CHECKPOINT).fingerprint
    for name, profile in PROFILES.items():
        for dtype in DTYPES:
            target = Target("no GPU", "1.7.1.116", dtype, fingerprint)
            plan, built_for = read_plan(tmp_path / dtype / "plans" / f"{name}.plan", target)
            print(f"{name} in {dtype}: a plan of {len(plan)} bytes")
            assert built_for == profile
            assert len(plan) > (tmp_path / dtype / f"{name}.onnx.data").stat().st_size / 2  # it has weights
    assert "[W]" not in output + log
    assert f"TensorRT cannot read {broken}/vae_encoder.onnx: " in output
    assert list((broken / "plans").iterdir()) == []


@pytest.mark.parametrize("version", ["10.14", "11.4"])
def test_our_calls_fit_the_signatures_of_the_real_bindings(version: str, tmp_path: Path) -> None:
    require(shutil.which("cc"), "it needs a C compiler")
    source = "".join(f"void {name}(void) {{ __builtin_trap(); }}\n" for name in ENTRY_POINTS.split())
    stand_in = tmp_path / "stand-in.so"
    compiler = ["cc", "-shared", "-nostdlib", "-x", "c", "-", "-o", stand_in]
    subprocess.run(compiler, input=source, text=True, check=True)
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        (tmp_path / f"lib{name}.so.{version.partition('.')[0]}").symlink_to(stand_in)

    libraries = ":".join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    report = json.loads(run_with(version, "our_calls", LD_LIBRARY_PATH=libraries)[0])
    assert report["version"].startswith(f"{version}.")
    assert set(report["called"]) >= CALLS
