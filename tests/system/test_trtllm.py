"""What the authors' code computes, with the AR stage on the TensorRT-LLM engine."""

import os
import sysconfig

import pytest

from tests.engines.bench import PLACEMENT, REAL, stand_in_only
from tests.support import reference
from tests.support.install import ROOT, new_environment
from tests.support.server import Server, wait_until
from triton_omni import Pipeline


@pytest.fixture(scope="module")
def float32_pipeline(library):
    with Pipeline(reference.CHECKPOINT, ar_engine="trtllm", kv_cache_tokens=8192, **PLACEMENT) as pipeline:
        yield pipeline


def report(name, result):
    """Shown by `pytest -rP`."""
    expected = reference.CASES[name]["expected"]
    if result.text != expected.get("text", ""):
        print(f"{name}: other text")
    elif result.image:
        print(f"{name}: latent error {reference.latent_error(name, result.latent):.2g}")


@stand_in_only
@pytest.mark.parametrize("name", reference.CASES)
def test_float32(float32_pipeline, name):
    result = float32_pipeline.generate(**reference.request(name))
    report(name, result)
    reference.assert_matches(name, result, "float32")


class ServerWithStandIn(Server):
    """Triton's Python ignores PYTHONPATH, so the stand-in gets a virtual environment of its own."""

    def __init__(self, folder, *flags, before="pass"):
        new_environment(folder)
        packages = folder / os.path.relpath(sysconfig.get_path("purelib"), sysconfig.get_path("data"))
        (packages / "checkout.pth").write_text(f"{ROOT}\n{ROOT / 'python_backends'}\n")
        (packages / "tensorrt_llm.py").write_text(
            f"from tests.engines import stand_in\n{before}\nstand_in.install()\n"
        )
        self._python = folder / "bin/python"
        super().__init__(*flags)

    def command(self):
        return [self._python, "-m", "triton_omni", "serve"]


FLAGS = ("--model", reference.CHECKPOINT, "--ar-engine", "trtllm", "--device", PLACEMENT["device"])


def test_bfloat16_through_triton(tmp_path):
    flags = (*FLAGS, "--dtype", "bfloat16", "--kv-cache-tokens", 8192)
    with Server(*flags) if REAL else ServerWithStandIn(tmp_path, *flags) as server:
        assert "the trtllm AR engine passed its self-check" in server.log
        assert server.metrics()['requests_waiting{stage="ar"}'] == 0
        assert not any(server.metrics().values())
        with_other_text = []
        for name in reference.CASES:
            result = server.client.generate(**reference.request(name))
            report(name, result)
            assert result.info["fingerprint"]["engine"] == "trtllm"
            if not reference.assert_matches(name, result, "bfloat16"):
                with_other_text.append(name)
        assert len(with_other_text) <= 5, "rounding may change the text of a few cases, not of most"
        server.wait_until_idle()
        assert server.stop() == 0


@stand_in_only
def test_a_server_that_fails_its_self_check_is_never_ready_even_with_one_load_thread(tmp_path):
    flags = (*FLAGS, "--kv-cache-tokens", 256, "--", "--model-load-thread-count=1")
    server = ServerWithStandIn(tmp_path, *flags, before="stand_in.api.LLM.habits.token_major = True")
    try:
        wait_until(lambda: server.process.poll() is not None or server.is_ready(), 250, "an outcome")
        assert server.process.poll() == 1, server.log
    finally:
        server.stop()
    (line,) = server.log.splitlines()
    assert "failed its self-check: layer 0's keys" in line
    assert line.endswith("use --ar-engine pytorch")
