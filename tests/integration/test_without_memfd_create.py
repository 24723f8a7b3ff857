"""conda-forge's Python has no `os.memfd_create`."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import small
from triton_omni.serving.openai.backend.channel import TritonChannel
from triton_omni.settings.triton_args import read_triton_args


@pytest.fixture(autouse=True)
def without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)


def test_a_picture_is_read(small_pipeline):
    size, _ = small.edit(small_pipeline, small.noise_image(seed=71))
    assert size == (64, 48)


def test_triton_is_given_the_roots_for_mutual_tls(tmp_path):
    (roots := tmp_path / "roots.pem").write_text("the operator's roots")
    args = read_triton_args(["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={roots}"])
    with closing(TritonChannel("127.0.0.1:1", args)) as channel:
        (flag,) = channel.triton_args()
        assert Path(flag.partition("=")[2]).read_text().startswith("the operator's roots\n-----BEGIN CERT")
