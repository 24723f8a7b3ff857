import pytest
import torch

from tests.support import small
from triton_omni.bagel.spec.config import BagelConfig, TransformerConfig, VaeConfig, VitConfig
from triton_omni.pipeline.memory import devices
from triton_omni.pipeline.memory.needs import ar_need, dit_need
from triton_omni.runtime import address_space
from triton_omni.settings import parse_settings
from triton_omni.settings.planned import PlannedSettings
from triton_omni.tools.doctor import live_checks, memory
from triton_omni.tools.doctor.examination import examine
from triton_omni.tools.doctor.findings import Verdict

BAGEL_7B = BagelConfig(
    TransformerConfig(28, 3584, 18944, 28, 4, 128, 152064, 32768, 1e6, 1e-6),
    VitConfig(26, 1152, 4304, 16, 14, 70),
    VaeConfig((128, 256, 512, 512), 2, 16),
    64,
)
CPU, FIRST, SECOND = torch.device("cpu"), "cuda:0", "cuda:1"


def findings(checkpoint, requests=True, **values):
    settings = parse_settings({"model": str(checkpoint), "device": "cpu", **values})
    return {finding.subject: finding for finding in examine(settings, requests=requests)}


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
    monkeypatch.setattr(live_checks, "choose_device", lambda name: torch.device(name or "cuda"))
    assert live_checks.judge_kernels(ran, parse_settings(values)).verdict is verdict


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


def test_too_little_address_space_for_a_server_is_broken(small_checkpoint, monkeypatch):
    monkeypatch.setattr(address_space, "limit", lambda: (4 << 30) - 1)
    finding = findings(small_checkpoint, requests=False)["tritonserver"]
    assert finding.verdict is Verdict.BROKEN
    assert finding.detail.endswith("3.9 GiB of address space, and a server needs at least 4 GiB")


def test_a_model_that_cannot_fit_is_not_loaded(small_checkpoint, monkeypatch):
    monkeypatch.setattr(devices, "free_on_host", lambda: 1000)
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
    assert live_checks.why_unavailable("trtllm", parse_settings({}), small.CONFIG, CPU)
    assert (
        live_checks.why_unavailable("trtllm", parse_settings({"ar_engine": "trtllm"}), small.CONFIG, CPU)
        is None
    )


@pytest.mark.parametrize(
    ("free", "verdicts"),
    [
        ({FIRST: 80e9}, [Verdict.OK]),
        ({FIRST: 48e9}, [Verdict.WARNING]),
        ({FIRST: 45e9}, [Verdict.BROKEN]),
        ({FIRST: 24e9, SECOND: 42e9}, [Verdict.OK, Verdict.OK]),
        ({FIRST: 40e9, SECOND: 24e9}, [Verdict.OK, Verdict.BROKEN]),
    ],
)
def test_placements_of_the_real_model(free, verdicts):
    settings, names = PlannedSettings.parse({}), list(free)
    needs = [ar_need(BAGEL_7B, settings, names[0]), dit_need(BAGEL_7B, settings, names[-1])]
    assert [round(need.weights / 1e9, 1) for need in needs] == [15.2, 27.2]
    assert needs[0].kv == 2 * 32768 * 57344
    assert [finding.verdict for finding in memory.judge(needs, free)][2:] == verdicts


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ({"ar_engine": "trtllm"}, Verdict.BROKEN),
        ({"ar_engine": "trtllm", "kv_cache_tokens": "16384"}, Verdict.OK),
        ({"kv_cache_tokens": "32768"}, Verdict.OK),
    ],
)
def test_tensorrt_llm_takes_its_activations_at_start(values, verdict):
    need = ar_need(BAGEL_7B, PlannedSettings.parse(values), FIRST)
    assert [finding.verdict for finding in memory.judge([need], {FIRST: 22e9})][1:] == [verdict]


def test_a_size_is_planned_as_a_gpu_on_any_machine():
    def examined(size):
        settings = parse_settings({"device_memory": size})
        return {finding.subject: finding for finding in examine(settings, requests=False)}

    found = examined("24GB")
    assert found["memory plan"].detail.startswith("shared weights; ")
    assert "of cuda:0's 24.0 GB" in found["memory plan"].detail
    assert "shared weights and the image expert offloaded" in found["BAGEL-7B's plan"].detail
    assert Verdict.BROKEN not in {finding.verdict for finding in found.values()}
    assert examined("1MB")["memory plan"].verdict is Verdict.BROKEN
