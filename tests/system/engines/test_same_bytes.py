"""Same request, same bytes, whatever else the server is doing."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import workload
from tests.support.calls import ROUTES, Call
from tests.support.server import Server
from triton_omni.ar.pytorch.sequence import CHUNK_TOKENS


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sixteen_clients_get_the_bytes_of_a_cold_synchronous_server(small_checkpoint, trigger, dtype):
    """https://github.com/vllm-project/vllm-omni/pull/4081"""
    requests, model = workload.mixed(trigger), ["--model", small_checkpoint, "--dtype", dtype]
    tight = ["--kv-cache-tokens", workload.TIGHT_POOL, "--max-batch-tokens", CHUNK_TOKENS + 4]
    plain = ["--no-async-scheduling", "--span-cache-bytes", 0]
    threaded = os.environ | {"OMP_NUM_THREADS": "2"}
    with Server(*model, *plain, env=threaded) as cold, Server(*model, *tight, env=threaded) as busy:
        alone, tokens = {}, {}
        for name, inputs in requests.items():
            call = Call(cold, "grpc", inputs)
            alone[name], tokens[name] = call.result(), call.info["branches"]["gen"]["tokens"]
        cold.process.terminate()
        assert min(tokens["long_prompt"], tokens["long_chat"]) > CHUNK_TOKENS
        assert all(3 * count > workload.TIGHT_POOL for name, count in tokens.items() if "edit" in name)
        assert len(set(alone.values())) == len(requests)
        assert all(answer.latent if answer.file else answer.text for answer in alone.values())

        turns = [(name, route) for name in requests for route in ROUTES]
        random.Random(0).shuffle(turns)
        with ThreadPoolExecutor(16) as clients:
            answers = list(clients.map(lambda turn: Call(busy, turn[1], requests[turn[0]]).result(), turns))
        assert [turn for turn, answer in zip(turns, answers, strict=True) if answer != alone[turn[0]]] == []
        busy.wait_until_idle()
        assert busy.metrics()["cache_hits_total"] > 0
