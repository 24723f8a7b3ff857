"""Triton's own routes, as its examples call them, and from behind a proxy."""

import base64
import json
import os
import re
import socketserver
import subprocess
import sys
import threading

import pytest

from tests.support import routes
from tests.support.install import ROOT
from tests.support.server import run_command

QUICK = {"text_input": "a cat", "seed": 1, "num_inference_steps": 2}


def test_generate_takes_id_and_stream(small_server):
    body = {**QUICK, "id": "42", "parameters": {"stream": False}}
    expected = base64.b64encode(small_server.client.generate(**QUICK).image_bytes).decode()
    status, whole = routes.generate(small_server, body)
    assert (status, whole["id"], whole["image"]) == (200, "42", expected)
    last = routes.generate_stream(small_server, {**QUICK, "id": "42", "stream": True})[-1]
    assert (last["id"], last["image"]) == ("42", expected)


def test_a_seed_of_minus_one_is_random_and_a_top_p_of_zero_greedy(small_server):
    question = {"text_input": "a cat", "modality": "text", "max_tokens": 12, "ignore_eos": True}
    inputs = {**question, "seed": -1, "top_p": 0.0, "temperature": 50.0}
    answers = [route(small_server, inputs)[1] for route in (routes.generate, routes.infer)]
    assert {answer["text_output"] for answer in answers} == {small_server.client.generate(**question).text}
    assert len({json.loads(answer["info"])["seed"] for answer in answers}) == 2


@pytest.fixture
def refusing_proxy():
    """A stand-in. Yields an environment that names it, and the first line of each request that it got."""
    asked = []

    class Refuse(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Refuse) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        yield env | dict.fromkeys(("grpc_proxy", "https_proxy", "http_proxy", "HTTP_PROXY"), url), asked
        proxy.shutdown()


def test_health_does_not_go_through_a_proxy(small_server, refusing_proxy):
    env, asked = refusing_proxy
    for url in (small_server.grpc, small_server.http):
        assert run_command("health", "--url", url, env=env).stdout == "ok\n"
    assert asked == []

    plain = f"import grpc; grpc.insecure_channel({small_server.grpc!r}).unary_unary('/x')(b'', timeout=30)"
    subprocess.run([sys.executable, "-c", plain], env=env, capture_output=True, timeout=60)
    assert asked[0].startswith(b"CONNECT"), "a channel without our options does go there"


def test_the_recipe_for_tritonclient(small_server, refusing_proxy, tmp_path):
    env, asked = refusing_proxy
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)
    (recipe,) = (block for block in blocks if "tritonclient" in block)
    assert recipe.count("127.0.0.1:8001") == 1
    script = recipe.replace("127.0.0.1:8001", small_server.grpc)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True, timeout=200)
    assert asked == []
    expected = small_server.client.generate("a red circle", seed=1)
    assert (tmp_path / "circle.png").read_bytes() == expected.image_bytes
