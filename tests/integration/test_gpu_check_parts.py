"""Each of these parts of `make gpu-check` fails when its feature is broken."""

from dataclasses import replace

import pytest
import torch

from build_scripts.gpu_check.parts import (
    adapter,
    graphs,
    interleaved,
    memory,
    neighbours,
    preemption,
    previews,
    served,
    training,
)
from build_scripts.gpu_check.random_folder import random_folder
from build_scripts.gpu_check.random_model import RandomCheckpoint, count_tokens
from build_scripts.gpu_check.workload import Workload
from triton_omni.ar.pytorch.pool import KvPool
from triton_omni.ar.pytorch.runner import Runner
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.bagel.linear.low_rank import LowRank
from triton_omni.bagel.model.offload import OffloadedExpert
from triton_omni.dit import work
from triton_omni.dit.adapters import AdapterCache
from triton_omni.dit.sde import Sde
from triton_omni.dit.stepper import Stepper

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the parts take minutes")


@pytest.fixture
def workload():
    return Workload.of_this_host()


def failed(rows):
    return [row.name for row in rows if row.status == "FAILED"]


def test_kv_that_does_not_come_back_fails_preemption(workload, monkeypatch):
    swap_in = KvPool.swap_in
    monkeypatch.setattr(
        KvPool, "swap_in", lambda pool, blocks, job: swap_in(pool, blocks, job._replace(kv=job.kv * 0))
    )
    names = failed(preemption.compare(workload))
    assert names
    assert all(name.endswith("crowded and alone") for name in names)


def test_a_pool_that_never_fills_fails_preemption(workload, monkeypatch):
    monkeypatch.setattr(preemption, "_PROMPT_TOKENS", 4096)
    assert failed(preemption.compare(workload)) == ["Preemptions, of 4 at once in a pool for one"]


def test_an_adapter_at_half_its_strength_fails(workload, monkeypatch):
    product = LowRank.product
    monkeypatch.setattr(LowRank, "product", lambda *given: product(*given[:-1], given[-1] / 2))
    (name,) = failed(adapter.compare(workload))
    assert "from the merged weights'" in name


def test_a_wrong_drift_and_a_kept_first_upload_fail_training(workload, monkeypatch):
    step, fetch, fetched = Sde.step, AdapterCache._fetch, []

    def keep_all_and_use_the_first(*given):
        fetched.append(fetch(*given))
        return fetched[0]

    monkeypatch.setattr(Sde, "step", lambda *given: step(*given[:-1], given[-1] * 1.05))
    monkeypatch.setattr(AdapterCache, "_fetch", keep_all_and_use_the_first)
    assert failed(training.compare(workload)) == [
        "A log-probability's distance from a recomputed one",
        "Growth of memory over 5 swaps, in adapters",
        "A rollout with an upload, and with the same file at start",
    ]


def test_updates_with_weak_and_unseeded_noise_fail_training(workload, monkeypatch):
    monkeypatch.setattr(Sde, "_noise", lambda sde, index, shape: torch.randn(shape) / 2)
    assert failed(training.compare(workload))[:2] == [
        "A rollout, beside another, a picture and a chat",
        "    its log-probabilities' distance from -0.5",
    ]


def test_a_preview_of_the_noisy_latent_fails(workload, monkeypatch):
    monkeypatch.setattr(Stepper, "estimate", lambda stepper: stepper.latent)
    (name,) = failed(previews.compare(workload))
    assert "from its expected picture" in name


def test_noise_that_differs_between_runs_fails_interleaved(workload, monkeypatch):
    monkeypatch.setattr(work, "draw_noise", lambda noise: torch.randn(noise.count))
    rows = list(interleaved.compare(workload))
    assert failed(rows) == ["An interleaved answer, beside another and alone"]
    assert all(row.value >= 1 for row in rows if "between parts" in row.name)


def test_a_layer_that_is_changed_on_its_way_fails_offloading(workload, monkeypatch):
    def offload(expert, layer, unbroken=OffloadedExpert.offload):
        layer.post_attention_layernorm.weight.mul_(1.1)
        unbroken(expert, layer)

    monkeypatch.setattr(OffloadedExpert, "offload", offload)
    assert len(failed(memory.offloading(workload))) == 2


def test_tokens_that_depend_on_their_batch_fail_neighbours(workload, monkeypatch):
    sample, start = Runner._sample, Workload.start
    monkeypatch.setattr(Runner, "_sample", lambda *given: sample(*given) // len(given[-1]))
    monkeypatch.setattr(
        Workload, "start", lambda workload, kernels: start(workload)
    )  # plain ones are quicker
    names = failed(neighbours.compare(replace(workload, clients=4, tokens=300)))
    kinds = "An answer", "A sampled answer", "A penalised, constrained answer"
    assert names == [f"{kind}, beside 3 chats" for kind in kinds]


def test_a_gpu_that_captures_nothing_fails_graphs_and_the_padding_gets_its_price(workload, monkeypatch):
    start = Workload.start
    monkeypatch.setattr(Workload, "on_gpu", True)
    monkeypatch.setattr(Workload, "start", lambda workload, kernels="", **rest: start(workload, **rest))
    assert failed(graphs.compare(workload)) == ["    graphs captured for it"]
    names = [row.name.partition(",")[0] for row in neighbours.price_of_padding(workload)]
    assert names == [f"{kind} answers for {clients}" for clients in (1, 2) for kind in ("Greedy", "Sampled")]


def test_a_server_that_does_not_start_fails_served_and_the_next_is_still_tried(workload, monkeypatch):
    monkeypatch.setattr(served, "_SERVERS", {"First": "--no-such-flag", "Second": "--nor-this"})
    assert failed(served.measure(workload)) == ["First", "Second"]


def test_the_folder_holds_the_random_model_and_its_tokens_can_be_counted(workload):
    with random_folder(workload.config, workload.device) as folder:
        stored, made = Checkpoint(folder), RandomCheckpoint(folder, workload.config, workload.device)
        assert (stored.config, stored.tensors.keys()) == (made.config, made.tensors.keys())
        assert all(torch.equal(stored.read(name), made.read(name)) for name in made.tensors)
        vocabulary = workload.config.transformer.vocabulary
        assert count_tokens(Tokenizer(stored).decode(range(vocabulary))) == vocabulary
