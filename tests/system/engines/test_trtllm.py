"""The TensorRT-LLM engine inside Triton."""

import json
import re
import subprocess
import sys

from tests.integration.ar.test_reference_cases import report
from tests.support import reference
from tests.support.engine_rig import PLACEMENT, REAL, stand_in_only
from tests.support.server import Server, wait_until
from tests.support.trtllm_stand_in.environment import WRONG_LAYOUT, with_stand_in


def server_with_stand_in(folder, *flags, before="pass"):
    return Server(*flags, wrapper=with_stand_in(folder, before))


FLAGS = ("--model", reference.CHECKPOINT, "--ar-engine", "trtllm", "--device", PLACEMENT["device"])


def test_bfloat16_through_triton(tmp_path):
    flags = (*FLAGS, "--dtype", "bfloat16", "--kv-cache-tokens", 8192)
    with Server(*flags) if REAL else server_with_stand_in(tmp_path, *flags) as server:
        assert "the trtllm AR engine passed its self-check" in server.log
        assert server.metrics()['requests_waiting{stage="ar"}'] == 0
        assert not any(server.metrics().values())
        with_other_text, names = [], reference.CASES if REAL else reference.SAMPLE
        for name in names:
            result = server.client.generate(**reference.request(name))
            report(name, result)
            assert result.info["fingerprint"]["engine"] == "trtllm"
            if not reference.assert_matches(name, result, "bfloat16"):
                with_other_text.append(name)
        assert len(with_other_text) <= len(names) // 3, "rounding may change a few texts, not most"
        server.wait_until_idle()
        assert server.stop() == 0


@stand_in_only
def test_a_server_that_fails_its_self_check_is_never_ready_even_with_one_load_thread(tmp_path):
    flags = (*FLAGS, "--kv-cache-tokens", 256, "--", "--model-load-thread-count=1")
    server = server_with_stand_in(tmp_path, *flags, before=WRONG_LAYOUT)
    try:
        wait_until(lambda: server.process.poll() is not None or server.is_ready(), 250, "an outcome")
        assert server.process.poll() == 1, server.log
    finally:
        server.stop()
    (line,) = server.log.splitlines()
    assert "failed its self-check: layer 0's keys" in line
    assert line.endswith("use --ar-engine pytorch")


@stand_in_only
def test_auto_starts_again_with_pytorch_after_a_failed_self_check(tmp_path):
    flags = (*FLAGS, "--ar-engine", "auto", "--kv-cache-tokens", 256)
    with server_with_stand_in(tmp_path, *flags, before=WRONG_LAYOUT) as server:
        assert re.search(
            "auto takes pytorch, as .* trtllm AR engine failed its self-check: layer", server.log
        )
        answer = server.client.generate("hello", modality="text", max_tokens=2)
        assert answer.info["fingerprint"]["engine"] == "pytorch"


@stand_in_only
def test_bench_engines_starts_both_and_finds_the_same_answers(tmp_path):
    imports, config = tmp_path / "imports", tmp_path / "config.yaml"
    prefix = with_stand_in(tmp_path, f"print(1, end='', file=open('{imports}', 'a'))")
    config.write_text("{dtype: float32, device: cpu, max_requests: 2}")
    flags = ["--model", reference.CHECKPOINT, "--config", config, "--tokens=6", "--repeats=1", "--seed=1"]
    command = [*prefix, sys.executable, "-m", "triton_omni", "bench", "engines", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert imports.read_text() == "1"  # by one of the two servers
    written = json.loads((tmp_path / "output/bench.json").read_bytes())
    assert written["setup"]["seed"] == 1
    assert all(figure["name"] in done.stdout for figure in written["figures"])
    agreement = [(figure["value"], figure["baseline"]) for figure in written["figures"][4:]]
    assert agreement == [(5, 5), (30, 30), (2, 2), (12, 12)]


@stand_in_only
def test_auto_starts_again_with_pytorch_after_a_step_that_ended_the_library(tmp_path):
    flags = (*FLAGS, "--ar-engine", "auto", "--kv-cache-tokens", 256)
    with server_with_stand_in(tmp_path, *flags, before="stand_in.api.Executor.forward = None") as server:
        assert re.search("auto takes pytorch, as .* a step failed, which ends TensorRT-LLM", server.log)
