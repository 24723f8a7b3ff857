"""A client keeps one gRPC channel."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support import small
from tests.support.server import Server, free_ports
from tests.support.workload import CHAT, THINKING_EDIT
from triton_omni import Client, InvalidArgument

FORKING = """
import multiprocessing, sys
from triton_omni import Client

client = Client(sys.argv[1])
client.check_health()
child = multiprocessing.get_context("fork").Process(target=client.check_health)
child.start()
child.join(30)
child.kill()
client.check_health()
sys.exit(child.exitcode != 0)
"""


def test_threads_refusals_and_health_share_a_channel(small_server, monkeypatch):
    made, make = [], grpc.insecure_channel
    monkeypatch.setattr(grpc, "insecure_channel", lambda *given: made.append(given) or make(*given))
    client = Client(small_server.grpc)
    client.check_health()
    with pytest.raises(InvalidArgument):
        client.generate("a cat", kv_transfer_token="a b")
    with ThreadPoolExecutor(4) as threads:
        texts = set(threads.map(lambda _: client.generate(**CHAT).text, range(8)))
    assert (len(made), len(texts)) == (1, 1)
    assert pickle.loads(pickle.dumps(client)).generate(**CHAT).text in texts


@pytest.mark.parametrize("port", ["http", "grpc"])
def test_masks_and_logprobs_cross_both_ports(small_server, small_pipeline, port):
    inputs = {
        **THINKING_EDIT,
        "mask": small.mask((64, 64), (0, 0, 9, 9)),
        "logprobs": True,
        "top_logprobs": 2,
    }
    updates, expected = [], small_pipeline.generate(**inputs)
    result = Client(getattr(small_server, port)).generate(**inputs, on_update=updates.append)
    assert result.image_bytes == expected.image_bytes
    assert (
        [entry for each in updates for entry in each.logprobs] == result.logprobs == expected.logprobs != []
    )


def test_a_client_that_has_been_used_works_after_a_fork(small_server):
    subprocess.run([sys.executable, "-c", FORKING, small_server.grpc], check=True, timeout=90)


def test_a_client_that_found_no_server_does_not_back_off_from_the_next(small_checkpoint):
    (port,) = free_ports(1)
    client = Client(f"grpc://127.0.0.1:{port}")
    with pytest.raises(ConnectionError, match=f"no answer from a triton-omni server at 127.0.0.1:{port}"):
        client.check_health()
    assert client._grpc._stubs == {}
    with Server("--model", small_checkpoint, "--grpc-port", port):
        assert client.generate(**CHAT).text


def test_a_server_takes_no_adapter_by_default(small_server):
    for client in small_server.client, Client(small_server.http):
        with pytest.raises(InvalidArgument, match="max_adapter_bytes is not set"):
            client.load_adapter("policy", b"a file")
