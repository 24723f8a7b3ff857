"""The plan at BAGEL-7B's sizes. `make gpu-budget` holds its estimates against the stages' own code."""

import re
import subprocess
import sys
from dataclasses import replace
from itertools import compress, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from build_scripts.cards import device_memory
from tests.support import small
from tests.support.install import ROOT
from triton_omni.api.errors import SetupError
from triton_omni.bagel.model.models import ImageModel, TextModel
from triton_omni.pipeline.memory import devices, needs
from triton_omni.pipeline.memory.devices import Devices
from triton_omni.pipeline.memory.fitting import fit, fits
from triton_omni.pipeline.memory.memory_plan import MemoryPlan
from triton_omni.settings.planned import PlannedSettings
from triton_omni.tools.bench.models import BAGEL_7B

TWO_CARDS = {"ar_device": "cuda:0", "dit_device": "cuda:1"}
SPLIT = {"dit_device": "cuda:0,cuda:1", "dit_parallel": "2"}


def asked(size, **values):
    settings = PlannedSettings.parse({"device_memory": size, **values})
    return MemoryPlan(BAGEL_7B, settings, Devices.of_size(settings))


def on_a_host(monkeypatch, free, gpus=None, store=2e9, **values):
    monkeypatch.setattr(devices, "default_store_bytes", lambda: int(store))
    monkeypatch.setattr(devices, "free_on_host", lambda: int(free))
    monkeypatch.setattr(devices, "gpu_count", lambda: len(gpus or ()))
    monkeypatch.setattr(devices, "_ask_apart", lambda names: dict(gpus))
    settings = PlannedSettings.parse(values)
    return MemoryPlan(BAGEL_7B, settings, Devices.of_this_host(settings))


def measures(plan):
    return {name for name, on in [("share", plan.shares), ("offload", plan.settings.offload)] if on}


@pytest.mark.parametrize("config", [small.CONFIG, BAGEL_7B], ids=["small", "7B"])
def test_the_weights_are_those_of_the_modules(config):
    settings = PlannedSettings()
    for need, kind in (needs.ar_need, TextModel), (needs.dit_need, ImageModel):
        with torch.device("meta"):
            numbers = sum(weight.numel() for weight in kind(config).parameters())
        assert need(config, settings, "cuda:0").weights == 2 * numbers


@pytest.mark.parametrize(
    ("size", "values", "taken"),
    [
        ("80GB", {}, {"share"}),
        ("80GB", {"share_weights": "false"}, set()),
        ("80GB", TWO_CARDS, set()),
        ("48GB", {}, {"share"}),
        ("39.38GiB", {}, {"share"}),
        ("32GB", {}, {"share", "offload"}),
        ("24GB", {}, {"share", "offload"}),
        ("32GB", {"quantize": "int8"}, {"share"}),
        ("24GB", {"quantize": "int8", "offload": "false"}, {"share"}),
        ("16GiB", {"quantize": "int8"}, {"share", "offload"}),
        ("48GB", {"share_weights": "false"}, {"offload"}),
        ("48GB", {"ar_engine": "trtllm"}, {"offload"}),
        ("80GB", {"share_weights": "true", "offload": "true"}, {"share", "offload"}),
        ("24GB", TWO_CARDS, {"offload"}),
        ("24GB", SPLIT, {"share", "offload"}),
        ("48GB", SPLIT, {"share"}),
        ("80GB", SPLIT, set()),
        ("40GB", {**TWO_CARDS, "share_weights": "true"}, set()),
    ],
)
def test_it_takes_the_measures_that_it_needs_and_no_others(size, values, taken):
    plan = fit(asked(size, **values))
    assert measures(plan) == taken
    assert bool(plan.settings.share_weights) == ("share" in taken)  # which is all that Triton's models see
    assert plan.settings.quantize == values.get("quantize")


def test_at_every_size_an_edit_fits_and_a_budget_grows_only_into_room():
    for size in range(24, 70):
        plan = fit(asked(f"{size}GB"))
        assert plan.for_one_edit("cuda:0") <= plan.room("cuda:0") < size * 1e9
        assert plan.budgets["kv_cache_tokens"] > needs.source_tokens(BAGEL_7B)
        assert plan.budgets["held_tokens"] >= needs.edit_tokens(BAGEL_7B)
        if plan.budgets["resident_tokens"]:
            assert plan.under_load("cuda:0") <= plan.room("cuda:0")


@settings(max_examples=20)
@given(
    placement=st.sampled_from([{}, {"share_weights": "false"}, {"ar_engine": "trtllm"}, TWO_CARDS, SPLIT]),
    precision=st.sampled_from([{}, {"quantize": "int8"}, {"quantize": "fp8", "kernels": "plain"}]),
    megabytes=st.integers(15_000, 16_000),
    step=st.integers(1500, 2500),
)
def test_more_memory_never_gives_a_shorter_request_or_a_slower_mode(placement, precision, megabytes, step):
    cards = [asked(f"{size}MB", **placement, **precision) for size in range(megabytes, 70_000, step)]
    fitting = [fits(card) for card in cards]
    assert fitting == sorted(fitting)
    plans = [fit(card) for card in compress(cards, fitting)]
    assert len(plans) > 1
    for smaller, larger in pairwise(plans):
        assert larger.longest_request >= smaller.longest_request
        assert bool(larger.settings.offload) <= bool(smaller.settings.offload)
        if larger.settings.offload == smaller.settings.offload:
            assert larger.budgets["kv_cache_tokens"] >= smaller.budgets["kv_cache_tokens"]


def test_ranks_share_wherever_that_enlarges_a_budget():
    """On this card the plan without sharing just fits."""
    card = asked("49GiB", **SPLIT)
    assert fits(card, share_weights=False, offload=False)
    assert (measures(plan := fit(card)), plan.budgets["kv_cache_tokens"]) == ({"share"}, 65536)


def test_triton_has_a_context_on_the_first_gpu_if_it_runs_the_ensemble():
    server, elsewhere = asked("80GB"), asked("80GB", device="cuda:1")
    assert elsewhere.room("cuda:1") - server.room("cuda:0") == devices.CONTEXT_BYTES
    assert replace(server, one_process=True).room("cuda:0") == elsewhere.room("cuda:1")
    stage = asked("80GB", stages="dit", mooncake_master="127.0.0.1:1")
    assert stage.room("cuda:0") == elsewhere.room("cuda:1")


@pytest.mark.parametrize("size", ["44.39GiB", "47.54GiB", "79.18GiB"])
@pytest.mark.parametrize(
    "values", [{"share_weights": "false"}, {"dit_device": "cuda:0,cuda:1"}, {"ar_engine": "trtllm"}], ids=str
)
def test_processes_on_one_gpu_are_capped_so_that_each_has_its_need_under_load(size, values):
    plan = fit(asked(size, **values))
    ar, dit = plan.on("cuda:0")
    caps = [plan.settings.memory_cap(name, "cuda:0") for name in ("ar", "dit")]
    caps[0] += ar.kv if "ar_engine" in values else 0
    assert all(cap > stage.total + stage.more_under_load for cap, stage in zip(caps, (ar, dit), strict=True))
    assert sum(caps) == pytest.approx(plan.devices.memory["cuda:0"] - 3 * devices.CONTEXT_BYTES, abs=10)
    assert plan.settings.memory_cap("dit", "cuda:1") is None


def test_a_process_that_has_its_gpu_to_itself_or_is_the_users_has_no_cap():
    pipeline = replace(asked("80GB", share_weights="false"), one_process=True)
    assert {
        fit(each).settings.memory_caps for each in (asked("80GB"), asked("80GB", **TWO_CARDS), pipeline)
    } == {()}


@pytest.mark.parametrize(
    ("size", "values", "tokens"),
    [
        ("80GB", {}, 3 * 4096),
        ("40GB", {}, 0),
        ("24GB", {"quantize": "int8"}, 0),
        ("80GB", {"offload": "true"}, 0),
        ("80GB", {"cuda_graphs": "false"}, 0),
        ("80GB", SPLIT, 0),
        ("80GB", {"device": "cpu"}, 0),
    ],
)
def test_denoising_has_graphs_only_where_they_can_run_and_memory_is_left(size, values, tokens):
    plan = fit(asked(size, **values))
    assert needs.graph_tokens(plan.settings, plan.devices.dit[0]) == tokens
    without = plan.changed(graph_tokens=0).stages[1].activations
    assert (plan.stages[1].activations > without) == bool(tokens)


def test_a_repository_that_was_rendered_without_a_plan_takes_no_memory_for_graphs():
    assert needs.graph_tokens(PlannedSettings.parse({}), "cuda:0") == 0


def test_a_large_card_or_a_host_with_room_keeps_its_settings(monkeypatch):
    on_a_card = fit(on_a_host(monkeypatch, 8e9, {"cuda:0": 80e9}))
    assert on_a_card.settings == PlannedSettings.parse({"share_weights": "true", "graph_tokens": "12288"})
    assert fit(on_a_host(monkeypatch, 56e9)).settings == PlannedSettings.parse({})


def test_a_host_that_is_short_shares_and_is_refused_only_for_the_weights(monkeypatch):
    plan = fit(on_a_host(monkeypatch, 31e9))
    assert plan.settings == PlannedSettings.parse({"share_weights": "true"})
    with pytest.raises(SetupError, match=r"cpu has 25.0 GB, .* 29.\d GB to start; .* with --quantize int8$"):
        fit(on_a_host(monkeypatch, 25e9))


@pytest.mark.parametrize("values", [{}, {"device_memory": "24GB"}], ids=["measured", "given"])
def test_offloading_needs_the_hosts_memory(monkeypatch, values):
    card = {"cuda:0": 24e9}
    assert measures(fit(on_a_host(monkeypatch, 22e9, card, **values))) == {"share", "offload"}
    with pytest.raises(SetupError, match=r"needs 21.1 GB of host memory, and 15.2 GB is free; .* int8$"):
        fit(on_a_host(monkeypatch, 15.2e9, card, **values))
    assert fit(on_a_host(monkeypatch, 15.2e9, card, quantize="int8", **values)).settings.offload
    assert not fit(on_a_host(monkeypatch, 8e9, card, quantize="int8", **values)).settings.offload


def test_beside_pinned_weights_the_store_gets_only_what_the_host_has_left(monkeypatch):
    """A batch job sees the whole machine's /dev/shm."""

    def store(free, card=24e9, **values):
        return fit(
            on_a_host(monkeypatch, free, {"cuda:0": card}, store=200e9, **values)
        ).settings.kv_store_bytes

    assert store(30e9) == 30e9 - 4e9 - needs.pinned_bytes(BAGEL_7B, PlannedSettings())
    assert (store(300e9), store(30e9, card=80e9), store(30e9, kv_store_bytes="3GB")) == (None, None, 3e9)
    with pytest.raises(SetupError, match=r"needs 36.1 GB of host memory, .* with --kv-store-bytes auto$"):
        store(30e9, kv_store_bytes="16GB")


def test_a_size_above_what_is_free_is_kept_with_a_warning(monkeypatch, caplog):
    for size in "23GB", "24GiB":
        planned = on_a_host(monkeypatch, 64e9, {"cuda:0": 23e9}, device_memory=size)
    assert planned.devices.memory == {"cuda:0": 24 << 30}
    assert caplog.messages == [
        "device_memory is 25.8 GB, but cuda:0 has only 23.0 GB free, so it may run out"
    ]


@pytest.mark.parametrize("size", ["24", "24564"])
def test_a_size_without_its_unit_is_named(size):
    with pytest.raises(SetupError, match=f"device_memory is .*{size}.*: must have its unit, as in 24GB"):
        asked(size)


def test_every_rank_needs_room_on_its_device_and_on_the_host(monkeypatch):
    cards = {"cuda:0": 80e9, "cuda:1": 25e9}
    plan = fit(on_a_host(monkeypatch, 64e9, cards, **SPLIT))
    assert (plan.settings.offload, round(plan.pinned_bytes / 1e9)) == (True, 32)
    with pytest.raises(SetupError, match=r"^cuda:1 has 10\.0 GB"):
        fit(on_a_host(monkeypatch, 64e9, {**cards, "cuda:1": 10e9}, **SPLIT))


def test_a_pool_that_is_given_is_kept_and_adapters_take_from_the_budgets():
    assert fit(asked("32GB", kv_cache_tokens="100000")).budgets["kv_cache_tokens"] == 100_000
    assert measures(fit(replace(asked("39.38GiB"), adapters=4 * 10**9))) == {"share", "offload"}


@pytest.mark.parametrize(
    ("size", "values", "way_out"),
    [
        ("20GB", {}, "it would fit with --quantize int8"),
        ("24GB", {"offload": "false"}, "it would fit with --offload"),
        ("24GB", {"share_weights": "false"}, "it would fit with --share-weights"),
        ("24GB", {"kv_cache_tokens": "65536"}, "it would fit with --kv-cache-tokens 11264"),
        ("24GB", {"ar_engine": "trtllm"}, "it would fit with --ar-engine pytorch"),
        ("24GB", {"dtype": "float32"}, "it would fit with --dtype bfloat16"),
        ("18GB", {"quantize": "fp8", "kernels": "plain"}, "it would fit with --quantize int8"),
        ("12GB", {}, "no flag makes it fit: .*"),
    ],
)
def test_what_does_not_fit_is_refused_with_flags_that_would(size, values, way_out):
    with pytest.raises(SetupError, match=f"^cuda:0 has {size[:2]}.0 GB, .* for one edit; {way_out}$"):
        fit(asked(size, **values))


def test_whether_tensorrt_llm_fits():
    assert [fits(asked(size), ar_engine="trtllm") for size in ("24GB", "80GB")] == [False, True]


def test_the_budgets_reach_a_model_as_parameters():
    assert PlannedSettings.parse({"held_tokens": "512", "offload": "true"}).held_tokens == 512
    with pytest.raises(SetupError, match="held_tokens is '-1': must be greater than or equal to 0"):
        PlannedSettings.parse({"held_tokens": "-1"})


def test_the_launcher_plans_without_torch():
    code = (
        "import sys; from triton_omni.settings import Settings;"
        "from triton_omni.serving.launcher.repository import resolve;"
        "print(resolve(Settings(offload=True)).offload, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]


def test_another_process_asks_for_the_gpus():
    with pytest.raises(SetupError, match=r"^device cuda:99 is not available: PyTorch"):
        devices._ask_apart(["cuda:99"])


def test_the_table_of_cards_is_what_the_plan_gives():
    table = (ROOT / "docs/deployment.md").read_text().partition("| Card |")[2].partition("\n\n")[0]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    assert rows
    for card, gibibytes, flags, offloads, longest, edit in rows:
        values = {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", flags)}
        plan = fit(
            asked(f"{gibibytes}GiB", **values, **({"offload": "false"} if "--no-offload" in flags else {}))
        )
        assert (bool(offloads), longest) == (bool(plan.settings.offload), f"{plan.longest_request:,}"), card
        assert edit == " and ".join(f"{plan.for_one_edit(each) / 1e9:.1f}" for each in plan.devices.memory)


def test_a_card_of_16_gb_is_told_to_quantise():
    with pytest.raises(SetupError, match=r"it would fit with --quantize int8$"):
        fit(asked(device_memory("RTX 4080")))


@pytest.mark.parametrize(("size", "most"), [(device_memory("L4"), 1), (device_memory("RTX 4090"), 6)])
def test_how_many_adapters_of_rank_64_a_small_card_has_room_for(size, most):
    plans = [replace(asked(size), adapters=count * 323 * 10**6) for count in (most, most + 1)]
    assert (fits(plans[0]), fits(plans[1]), fits(plans[1], quantize="int8")) == (True, False, True)


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_eight_bits_take_more_room_where_no_fused_kernel_scales_them(quantize):
    def activations(adapters=0, **values):
        plan = replace(asked("80GB", quantize=quantize, offload="true", **values), adapters=adapters)
        return [stage.activations for stage in plan.stages]

    (ar, dit), (plain_ar, plain_dit) = activations(), activations(kernels="plain")
    assert (plain_ar > ar, plain_dit > dit) == (True, True)
    assert activations(adapters=1) == [ar, plain_dit]
