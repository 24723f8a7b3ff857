import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import small
from tests.support.server import run_command
from triton_omni.bagel.config import BagelConfig, TransformerConfig, VaeConfig, VitConfig
from triton_omni.doctor import memory, system, trial
from triton_omni.doctor.examination import examine
from triton_omni.doctor.findings import Verdict
from triton_omni.settings import parse_settings

BAGEL_7B = BagelConfig(
    TransformerConfig(28, 3584, 18944, 28, 4, 128, 152064, 32768, 1e6, 1e-6),
    VitConfig(26, 1152, 4304, 16, 14, 70),
    VaeConfig((128, 256, 512, 512), 2, 16),
    64,
)
CPU, FIRST, SECOND = torch.device("cpu"), torch.device("cuda", 0), torch.device("cuda", 1)


def findings(checkpoint, requests=True, **values):
    settings = parse_settings({"model": str(checkpoint), "device": "cpu", **values})
    return {finding.subject: finding for finding in examine(settings, requests=requests)}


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


@pytest.mark.parametrize(
    ("ran", "values", "verdict"),
    [
        ("fused", {}, Verdict.OK),
        ("fused except swiglu", {}, Verdict.WARNING),
        ("plain", {}, Verdict.WARNING),
        ("plain", {"kernels": "plain"}, Verdict.OK),
        ("ar: plain; dit: fused", {"ar_device": "cpu"}, Verdict.OK),
    ],
)
def test_a_gpu_that_lost_its_fused_kernels_is_a_warning(ran, values, verdict, monkeypatch):
    monkeypatch.setattr(trial, "choose_device", lambda name: torch.device(name or "cuda"))
    assert trial.judge_kernels(ran, parse_settings(values)).verdict is verdict


def test_a_fault_that_only_a_request_shows_fails_the_command(small_checkpoint, tmp_path):
    shutil.copytree(small_checkpoint, tmp_path, dirs_exist_ok=True)
    weights = load_file(small_checkpoint / "ae.safetensors")
    weights["decoder.conv_out.bias"] = weights["decoder.conv_out.bias"] * torch.nan
    save_file(weights, tmp_path / "ae.safetensors")
    done = run_command("doctor", "--model", tmp_path, "--device", "cpu")
    assert done.returncode == 1
    assert re.search(r"^BROKEN +engine pytorch .*the picture is not finite", done.stdout, re.M), done.stdout
    assert done.stderr.endswith("broken: engine pytorch\n")


@pytest.mark.parametrize(
    ("values", "subject", "detail"),
    [
        ({"model": "/no/such/folder"}, "model", "neither a folder"),
        ({"dit_device": "cuda:99"}, "model", "cuda:99 is not available"),
        ({"kv_store_bytes": "1PiB"}, "/dev/shm", "bytes free"),
        ({"tensorrt_plans": "/no/such/folder"}, "TensorRT plans", "holds none of"),
    ],
)
def test_what_is_broken_is_named_and_no_server_is_started(small_checkpoint, values, subject, detail):
    found = findings(small_checkpoint, **values)
    assert [name for name, finding in found.items() if finding.verdict is Verdict.BROKEN] == [subject]
    assert detail in found[subject].detail
    assert all(found[name].verdict is Verdict.SKIPPED for name in found if name.startswith("engine"))


def test_a_model_that_cannot_fit_is_not_loaded(small_checkpoint, monkeypatch):
    monkeypatch.setattr(system, "free_memory", lambda device: 1000)
    found = findings(small_checkpoint)
    assert (found["memory of cpu"].verdict, found["engine pytorch"].verdict) == (
        Verdict.BROKEN,
        Verdict.SKIPPED,
    )


def test_a_store_too_small_for_an_edit_is_a_warning(small_checkpoint):
    assert (
        findings(small_checkpoint, requests=False, kv_store_bytes=1000)["/dev/shm"].verdict is Verdict.WARNING
    )


def test_the_chosen_engine_is_tried_even_where_it_is_missing():
    assert trial.why_unavailable("trtllm", parse_settings({}), small.CONFIG, CPU)
    assert trial.why_unavailable("trtllm", parse_settings({"ar_engine": "trtllm"}), small.CONFIG, CPU) is None


@pytest.mark.parametrize(
    ("free", "verdicts"),
    [
        ({FIRST: 80e9}, [Verdict.OK]),
        ({FIRST: 48e9}, [Verdict.WARNING]),
        ({FIRST: 45e9}, [Verdict.BROKEN]),
        ({FIRST: 24e9, SECOND: 40e9}, [Verdict.OK, Verdict.OK]),
        ({FIRST: 40e9, SECOND: 24e9}, [Verdict.OK, Verdict.BROKEN]),
    ],
)
def test_placements_of_the_real_model(free, verdicts):
    settings, devices = parse_settings({}), list(free)
    needs = [memory.ar_need(BAGEL_7B, settings, devices[0]), memory.dit_need(BAGEL_7B, settings, devices[-1])]
    assert [round(need.weights / 1e9, 1) for need in needs] == [15.2, 27.2]
    assert needs[0].kv == 2 * 32768 * 57344
    assert [finding.verdict for finding in memory.judge(needs, free)][2:] == verdicts
