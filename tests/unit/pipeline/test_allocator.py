"""What a stage asks of torch's allocator, whose functions are stand-ins here."""

import resource
from types import SimpleNamespace

import pytest
import torch

from triton_omni import SetupError
from triton_omni.pipeline.memory.allocator import configure_allocator
from triton_omni.settings.planned import PlannedSettings

CAPS = PlannedSettings.parse({"memory_caps": "ar@cuda:0=20,dit@cuda:0=50"})
GROWING = "expandable_segments:True"


@pytest.fixture
def calls(monkeypatch):
    calls = []
    for name in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", calls.append)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda part, _: calls.append(part))
    return calls


@pytest.mark.parametrize(
    ("stage", "device", "expected"),
    [
        ("ar", "cuda:0", [GROWING, 0.25]),
        ("dit", "cuda:0", [GROWING, 0.625]),
        ("dit", "cuda:1", [GROWING]),
        ("dit", "cpu", []),
    ],
)
def test_a_process_is_capped_only_where_it_shares_a_gpu(calls, stage, device, expected):
    configure_allocator(CAPS, stage, torch.device(device))
    assert calls == expected


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_users_own_settings_are_kept(calls, monkeypatch, name):
    monkeypatch.setenv(name, "expandable_segments:False")
    configure_allocator(CAPS, "ar", torch.device("cuda:0"))
    assert calls == [0.25]


def test_segments_do_not_grow_where_addresses_are_limited(calls, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64 << 30,) * 2)
    configure_allocator(CAPS, "dit", torch.device("cuda:1"))
    assert calls == []


def test_a_cap_that_was_edited_wrongly_is_named():
    with pytest.raises(SetupError, match=r"memory_caps is .*dit@cuda:0=30GB.*: must be like"):
        PlannedSettings.parse({"memory_caps": "dit@cuda:0=30GB"})
    assert PlannedSettings.parse({"memory_caps": ""}).memory_caps == ()
