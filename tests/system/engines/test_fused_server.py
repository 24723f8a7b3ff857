"""Requests through a real Triton server and the fused kernels, in the interpreter."""

import numpy as np

from tests.support import small
from tests.support.server import Server, run_command

PICTURE = {"seed": 1, "num_inference_steps": 3, "return_latent": True}
REQUESTS = [
    PICTURE,
    {**PICTURE, "images": [small.noise_image()]},
    {"images": [small.noise_image(1)], "modality": "text", "max_tokens": 4},
]


def test_drawing_editing_and_answering(small_checkpoint, small_pipeline, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    flags = ("--dtype", "float32", "--device", "cpu", "--kernels", "fused")
    with Server("--model", small_checkpoint, *flags) as server:
        for inputs in REQUESTS:
            found, expected = (each.generate("a cat", **inputs) for each in (server.client, small_pipeline))
            assert found.info["fingerprint"]["kernels"] == "fused"
            assert found.text == expected.text
            assert np.linalg.norm(found.latent - expected.latent) <= 1e-4 * np.linalg.norm(expected.latent)


def test_on_a_cpu_they_need_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    done = run_command("generate", "a red circle", "--device", "cpu", "--kernels", "fused")
    assert done.returncode == 1
    assert "kernels is fused, but cpu runs them only with TRITON_INTERPRET=1" in done.stderr
