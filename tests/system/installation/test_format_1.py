"""What 438c2bd rendered still serves."""

import shutil

import pytest

import triton_omni
from tests.support import routes
from tests.support.server import PlainTriton, Ports
from tests.unit.test_format_1 import STORED
from triton_omni.serving.launcher.repository import triton_flags
from triton_omni.settings import parse_settings
from triton_omni.tools.demo.scoring import picture_fault


def test_the_repository_serves_under_a_plain_tritonserver(tmp_path):
    ports = Ports.free()
    repository = shutil.copytree(STORED / "repository", tmp_path / "models")
    flags = triton_flags(parse_settings(ports.as_settings()), repository)
    with PlainTriton(tmp_path, ports, *flags) as server:
        result = server.client.generate("a red circle", seed=1, num_inference_steps=9)
        with pytest.raises(triton_omni.InvalidArgument, match="max_steps, is 9"):
            server.client.generate("a red circle", num_inference_steps=10)
        status, refusal = routes.generate(
            server, {"text_input": "a", "modality": "interleaved", "num_inference_steps": 9}
        )
        assert (status, "render it again" in refusal["error"]) == (400, True)
    assert picture_fault(result.image, "red", "circle") is None
    assert result.info["fingerprint"]["dtype"] == "float32"
