"""`doctor`, down to real requests."""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.server import run_command
from triton_omni.settings import parse_settings
from triton_omni.tools.doctor.live_checks import try_groups


def test_a_sound_installation_passes(small_checkpoint):
    done = run_command("doctor", "--model", small_checkpoint, "--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    for line in ("torch", "tritonserver", "/dev/shm", "memory of cpu", r"engine pytorch .* edited a 64x64"):
        assert re.search(rf"^ok +{line}", done.stdout, re.M), done.stdout
    assert re.search(
        r"^skipped +engine trtllm +TensorRT-LLM (is not installed|needs a GPU)", done.stdout, re.M
    )
    assert re.search(r"^ok +kernels +plain$", done.stdout, re.M)
    assert done.stdout.endswith("nothing is broken\n")


def test_a_group_of_ranks_is_tried_once():
    (finding,) = try_groups(parse_settings({"dit_device": ["cpu"] * 4, "dit_parallel": 2}), requests=True)
    assert re.match(r"ok +ranks +cpu, cpu passed their self-check", str(finding))


def test_a_fault_that_only_a_request_shows_fails_the_command(small_checkpoint, tmp_path):
    shutil.copytree(small_checkpoint, tmp_path, dirs_exist_ok=True)
    weights = load_file(small_checkpoint / "ae.safetensors")
    weights["decoder.conv_out.bias"] = weights["decoder.conv_out.bias"] * torch.nan
    save_file(weights, tmp_path / "ae.safetensors")
    done = run_command("doctor", "--model", tmp_path, "--device", "cpu")
    assert done.returncode == 1
    assert re.search(r"^BROKEN +engine pytorch .*the picture is not finite", done.stdout, re.M), done.stdout
    assert done.stderr.endswith("broken: engine pytorch\n")
