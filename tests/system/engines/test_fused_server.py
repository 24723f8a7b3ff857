"""The fused kernels are imported and chosen inside a real Triton, where they run in the interpreter."""

import numpy as np

from tests.support.server import Server
from tests.support.workload import PICTURE


def test_a_picture_agrees_with_the_plain_kernels(small_checkpoint, small_pipeline, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    flags = ("--dtype", "float32", "--device", "cpu", "--kernels", "fused", "--share-weights")
    with Server("--model", small_checkpoint, *flags) as server:
        found, expected = (
            each.generate(**PICTURE, return_latent=True) for each in (server.client, small_pipeline)
        )
    assert found.info["fingerprint"]["kernels"] == "fused"
    assert np.linalg.norm(found.latent - expected.latent) <= 1e-4 * np.linalg.norm(expected.latent)
