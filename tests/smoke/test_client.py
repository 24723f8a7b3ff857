"""A client keeps one gRPC channel."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.server import Server, free_ports
from tests.support.workload import CHAT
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
        client.generate("a cat", width=4096)
    with ThreadPoolExecutor(4) as threads:
        texts = set(threads.map(lambda _: client.generate(**CHAT).text, range(8)))
    assert (len(made), len(texts)) == (1, 1)
    assert pickle.loads(pickle.dumps(client)).generate(**CHAT).text in texts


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
