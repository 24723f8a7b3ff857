"""Same request, same bytes, whatever else the server is doing."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import workload
from tests.support.calls import ROUTES, Bytes, Call
from tests.support.server import Server
from triton_omni import Pipeline
from triton_omni.ar.pytorch.sequence import CHUNK_TOKENS


def assert_the_workload_is_hard(answers, tokens):
    assert min(tokens["long_prompt"], tokens["long_chat"]) > CHUNK_TOKENS
    assert all(3 * count > workload.TIGHT_POOL for name, count in tokens.items() if "edit" in name)
    assert len(set(answers.values())) == len(answers)
    assert all(answer.latent if answer.file else answer.text for answer in answers.values())


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_sixteen_clients_get_the_bytes_of_a_cold_synchronous_server(small_checkpoint, trigger):
    """https://github.com/vllm-project/vllm-omni/pull/4081"""
    requests, model = workload.mixed(trigger), ["--model", small_checkpoint, "--dtype", "float32"]
    tight = ["--kv-cache-tokens", workload.TIGHT_POOL, "--max-batch-tokens", CHUNK_TOKENS + 4]
    plain = ["--no-async-scheduling", "--span-cache-bytes", 0]
    threaded = os.environ | {"OMP_NUM_THREADS": "2"}
    with Server(*model, *plain, env=threaded) as cold, Server(*model, *tight, env=threaded) as busy:
        alone, tokens = {}, {}
        for name, inputs in requests.items():
            call = Call(cold, "grpc", inputs)
            alone[name], tokens[name] = call.result(), call.info["branches"]["gen"]["tokens"]
        cold.process.terminate()
        assert_the_workload_is_hard(alone, tokens)

        turns = [(name, route) for name in requests for route in ROUTES]
        random.Random(0).shuffle(turns)
        with ThreadPoolExecutor(16) as clients:
            answers = list(clients.map(lambda turn: Call(busy, turn[1], requests[turn[0]]).result(), turns))
        assert [turn for turn, answer in zip(turns, answers, strict=True) if answer != alone[turn[0]]] == []
        busy.wait_until_idle()
        assert busy.metrics()["cache_hits_total"] > 0


def test_in_bfloat16_they_get_those_of_a_cold_synchronous_pipeline(small_checkpoint, trigger, two_threads):
    requests = {name: {**inputs, "return_latent": True} for name, inputs in workload.mixed(trigger).items()}
    with Pipeline(small_checkpoint, dtype="bfloat16", async_scheduling=False, span_cache_bytes=0) as cold:
        results = {name: cold.generate(**inputs) for name, inputs in requests.items()}
    alone = {name: Bytes.of(result) for name, result in results.items()}
    tokens = {name: result.info["branches"]["gen"]["tokens"] for name, result in results.items()}
    assert_the_workload_is_hard(alone, tokens)

    turns = list(requests) * len(ROUTES)
    random.Random(0).shuffle(turns)
    tight = {"kv_cache_tokens": workload.TIGHT_POOL, "max_batch_tokens": CHUNK_TOKENS + 4}
    with Pipeline(small_checkpoint, dtype="bfloat16", **tight) as busy, ThreadPoolExecutor(16) as clients:
        answers = list(clients.map(lambda name: busy.generate(**requests[name]), turns))
    assert [
        name for name, answer in zip(turns, answers, strict=True) if Bytes.of(answer) != alone[name]
    ] == []
    assert any(answer.info["cached_tokens"] for answer in answers)
