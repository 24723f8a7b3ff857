"""A server that has planned for little memory."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import psutil
import pytest

from tests.support import small, workload
from tests.support.calls import Bytes, Call
from tests.support.server import Server, assert_one_line, free_port_flags, run_command, wait_until
from triton_omni.pipeline.memory.devices import Devices
from triton_omni.pipeline.memory.fitting import tightest
from triton_omni.pipeline.memory.memory_plan import MemoryPlan
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.serving.launcher import process
from triton_omni.serving.launcher.installation import Installation
from triton_omni.settings import Settings
from triton_omni.settings.planned import PlannedSettings


@pytest.fixture(scope="module")
def server(small_checkpoint):
    """It has just enough for one edit, so the plan must share, and every budget is at its least."""
    settings = PlannedSettings(dtype="float32", offload=True)
    size = tightest(MemoryPlan(small.CONFIG, settings, Devices("cpu", ("cpu",), {"cpu": 1}))).for_one_edit(
        "cpu"
    )
    flags = ["--dtype", "float32", "--device", "cpu", "--offload", "--device-memory", size]
    with Server("--model", small_checkpoint, *flags, *workload.ENDLESS_FLAGS) as server:
        yield server


def has_torch(own):
    return any("libtorch" in mapping.path for mapping in own.memory_maps())


def test_the_plan_is_one_line_and_one_process_holds_the_weights(server):
    (line,) = [line for line in server.log.splitlines() if "memory plan" in line]
    assert (
        "shared weights and the image expert offloaded; tokens of KV: 2304 in the AR pool, 0 resident" in line
    )
    launcher = psutil.Process(server.process.pid)
    assert list(filter(has_torch, [launcher, *launcher.children(recursive=True)])) == [
        server.stub("bagel_ar")
    ]
    assert "passed its self-check" in server.log


def test_requests_at_once_get_the_bytes_of_a_server_without_the_measures(server, uncached, trigger):
    requests = list(workload.mixed(trigger).values())
    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(lambda inputs: Call(server, "grpc", inputs).result(), requests))
    assert answers == list(map(uncached, requests))
    server.wait_until_idle()
    assert server.metrics()['requests_waiting{stage="dit"}'] == 0


def test_a_cancelled_picture_frees_the_stage(server):
    Call(server, "grpc_stream", workload.ENDLESS_PICTURE).wait_for("step").cancel()
    server.wait_until_idle()
    assert Call(server, "http", workload.EDIT).result().file


def test_the_death_of_the_shared_process_fails_pictures_and_the_server_is_restored(server, small_pipeline):
    call = Call(server, "sse", workload.ENDLESS_PICTURE).wait_for("step")
    server.stub("bagel_ar").send_signal(signal.SIGKILL)
    assert str(call.error(15)).startswith("stage_failed: dit: ")
    wait_until(lambda: server.log.count("ready on") == 2, 90)
    expected = Bytes.of(small_pipeline.generate(**workload.EDIT, return_latent=True))
    assert Call(server, "sse", workload.EDIT).result() == expected


def test_what_cannot_fit_is_one_line_before_any_start(small_checkpoint):
    done = run_command("serve", *free_port_flags(), "--model", small_checkpoint, "--device-memory", "1MB")
    assert_one_line(done, " has 1.0 MB")


def test_triton_is_told_to_take_no_memory_on_any_gpu(monkeypatch):
    monkeypatch.setattr(process, "gpu_count", lambda: 2)
    monkeypatch.setattr(Installation, "has_flag", lambda _, flag: flag != "--enable-peer-access")
    popen = mock.Mock(side_effect=InterruptedError)
    monkeypatch.setattr(process.subprocess, "Popen", popen)
    with closing(RunFolder()) as folder, pytest.raises(InterruptedError):
        process.TritonProcess(Settings(), folder)
    assert [flag for flag in popen.call_args.args[0] if "-pool-" in flag or "-peer-" in flag] == [
        "--cuda-memory-pool-byte-size=0:0",
        "--cuda-memory-pool-byte-size=1:0",
        "--pinned-memory-pool-byte-size=0",
    ]


def test_the_real_server_runs_without_its_pinned_pool(server):
    assert "--pinned-memory-pool-byte-size=0" in server.stub("bagel_ar").parent().cmdline()
