"""The plan at BAGEL-7B's sizes. `make gpu-budget` holds its estimates against the stages' own code."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.support import small
from tests.support.install import ROOT
from triton_omni.api.errors import SetupError
from triton_omni.bagel.models import ImageModel, TextModel
from triton_omni.pipeline.memory import devices, needs
from triton_omni.pipeline.memory.devices import Devices
from triton_omni.pipeline.memory.plan import Plan, fit, fits
from triton_omni.pipeline.memory.planned import PlannedSettings
from triton_omni.tools.bench.models import BAGEL_7B

TWO_CARDS = {"ar_device": "cuda:0", "dit_device": "cuda:1"}
SPLIT = {"dit_device": "cuda:0,cuda:1", "dit_parallel": "2"}


def asked(size, **values):
    settings = PlannedSettings.parse({"device_memory": size, **values})
    return Plan(BAGEL_7B, settings, Devices.of_size(settings))


def on_a_host(monkeypatch, free, gpus=None, **values):
    monkeypatch.setattr(devices, "free_on_host", lambda: int(free))
    monkeypatch.setattr(devices, "gpu_count", lambda: len(gpus or ()))
    monkeypatch.setattr(devices, "_ask_apart", lambda names: dict(gpus))
    settings = PlannedSettings.parse(values)
    return Plan(BAGEL_7B, settings, Devices.of_this_host(settings))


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
        ("40GB", {}, {"share"}),
        ("32GB", {}, {"share", "offload"}),
        ("24GB", {}, {"share", "offload"}),
        ("24GB", {"quantize": "int8"}, {"share"}),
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
        ("80GB", {"held_tokens": "40000"}, 0),
    ],
)
def test_denoising_has_graphs_only_where_they_can_run_and_memory_is_left(size, values, tokens):
    plan = fit(asked(size, **values))
    assert needs.graph_tokens(BAGEL_7B, plan.settings, plan.devices.dit[0]) == tokens
    without = plan.changed(graph_tokens=0).stages[1].activations
    assert (plan.stages[1].activations > without) == bool(tokens)


def test_a_large_card_or_a_host_with_room_keeps_its_settings(monkeypatch):
    on_a_card = fit(on_a_host(monkeypatch, 8e9, {"cuda:0": 80e9}))
    assert on_a_card.settings == PlannedSettings.parse({"share_weights": "true"})
    assert fit(on_a_host(monkeypatch, 56e9)).settings == PlannedSettings.parse({})


def test_a_host_that_is_short_shares_and_is_refused_only_for_the_weights(monkeypatch):
    plan = fit(on_a_host(monkeypatch, 31e9))
    assert plan.settings == PlannedSettings.parse({"share_weights": "true"})
    with pytest.raises(SetupError, match=r"cpu has 25.0 GB, .* 29.\d GB to start; .* with --quantize int8$"):
        fit(on_a_host(monkeypatch, 25e9))


@pytest.mark.parametrize("values", [{}, {"device_memory": "24GB"}], ids=["measured", "given"])
def test_offloading_needs_the_hosts_memory(monkeypatch, values):
    assert measures(fit(on_a_host(monkeypatch, 16e9, {"cuda:0": 25e9}, **values))) == {"share", "offload"}
    with pytest.raises(SetupError, match=r"needs 15.0 GB of host memory, and 8.0 GB is free; .* int8$"):
        fit(on_a_host(monkeypatch, 8e9, {"cuda:0": 25e9}, **values))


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
    assert (plan.settings.offload, round(plan.pinned_bytes / 1e9)) == (True, 30)
    with pytest.raises(SetupError, match=r"^cuda:1 has 10\.0 GB"):
        fit(on_a_host(monkeypatch, 64e9, {**cards, "cuda:1": 10e9}, **SPLIT))


def test_a_pool_that_is_given_is_kept_and_adapters_take_from_the_budgets():
    assert fit(asked("32GB", kv_cache_tokens="100000")).budgets["kv_cache_tokens"] == 100_000
    assert measures(fit(replace(asked("40GB"), adapters=4 * 10**9))) == {"share", "offload"}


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
    with pytest.raises(SetupError, match="held_tokens is '-1': must be a whole number"):
        PlannedSettings.parse({"held_tokens": "-1"})


def test_the_launcher_plans_without_torch():
    code = (
        "import sys; from triton_omni.runtime.settings import Settings;"
        "from triton_omni.serving.launcher.repository import resolve;"
        "print(resolve(Settings(offload=True)).offload, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]


def test_another_process_asks_for_the_gpus():
    assert devices._ask_apart(["cuda:99"]) == {}


def test_the_table_of_cards_is_what_the_plan_gives():
    table = (ROOT / "docs/deployment.md").read_text().partition("| Card |")[2].partition("\n\n")[0]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    assert rows
    for card, flags, shares, offloads, longest, edit in rows:
        values = {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", flags)}
        plan = fit(asked(card.removeprefix("Two of "), **values))
        assert (bool(shares), bool(offloads)) == (plan.shares, bool(plan.settings.offload)), card
        assert longest == f"{min(plan.budgets['kv_cache_tokens'], BAGEL_7B.transformer.context):,}"
        assert edit == " and ".join(f"{plan.for_one_edit(each) / 1e9:.1f}" for each in plan.devices.memory)


@pytest.mark.parametrize(("size", "most"), [("24GB", 1), ("24GiB", 6)])
def test_how_many_adapters_of_rank_64_a_small_card_has_room_for(size, most):
    plans = [replace(asked(size), adapters=count * 323 * 10**6) for count in (most, most + 1)]
    assert (fits(plans[0]), fits(plans[1]), fits(plans[1], quantize="int8")) == (True, False, True)


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_eight_bits_take_more_room_where_no_fused_kernel_scales_them(quantize):
    def activations(adapters=0, **values):
        plan = replace(asked("80GB", quantize=quantize, **values), adapters=adapters)
        return [stage.activations for stage in plan.stages]

    (ar, dit), (plain_ar, plain_dit) = activations(), activations(kernels="plain")
    assert (plain_ar > ar, plain_dit > dit) == (True, True)
    assert activations(adapters=1) == [ar, plain_dit]
