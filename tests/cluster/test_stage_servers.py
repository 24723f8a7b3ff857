"""Stage servers that share a host with their front and its Mooncake master."""

import shutil

import pytest

from tests.cluster.hosts import ENVIRONMENT
from tests.support.calls import Call
from tests.support.namespaces import Master, Network
from tests.support.server import COMMAND, PlainTriton, Ports, Server, run_command, wait_until
from tests.unit.test_format_1 import STAGE_REPOSITORY, contents
from triton_omni.serving.launcher.repository import triton_flags
from triton_omni.settings import Settings

STORE = "--dtype=float32", "--mooncake-master=127.0.0.1:50051", "--kv-store-bytes=64MiB"
PICTURE = {"text_input": "a red circle", "seed": 1, "num_inference_steps": 3}


def plain_stage_server(host, scratch, models):
    """Start `tritonserver` itself, with the flags that `repository` prints."""
    ports = Ports.free()
    flags = triton_flags(Settings(**ports.as_settings()), models)
    return PlainTriton(scratch, ports, *flags, wrapper=host.wrapper, env=ENVIRONMENT)


@pytest.fixture
def host():
    with Network() as network:
        host = network.host("all")
        Master(host, "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1")
        yield host


def serve(host, *flags):
    return Server(*STORE, *flags, wrapper=host.wrapper, env=ENVIRONMENT)


def assert_healthy(host, server, *flags):
    assert host.run(*COMMAND, "health", "--url", server.grpc, *flags) == "ok\n"


def draw(host, front):
    wait_until(lambda: "the dit replica" in front.log and "takes work" in front.log, 60, "a replica")
    return host.call(Call, front, "sse", PICTURE).result()


def test_a_migrated_repository_serves_a_front_under_a_plain_tritonserver(host, tmp_path):
    models = shutil.copytree(STAGE_REPOSITORY, tmp_path / "models")
    assert run_command("migrate", models).returncode == 0
    with plain_stage_server(host, tmp_path, models) as stage, serve(host, f"--dit-url={stage.grpc}") as front:
        assert_healthy(host, stage)
        assert draw(host, front).file


def test_serve_loads_a_read_only_repository_that_has_not_been_migrated(host, tmp_path):
    models = shutil.copytree(STAGE_REPOSITORY, tmp_path / "models")
    host.run("mount", "--bind", "--read-only", models, models)
    with serve(host, "--name=other", "--stages=ar", "--", f"--model-repository={models}") as server:
        assert_healthy(host, server, "--name=bagel")
        assert f"run `triton-omni migrate {models}`" in server.log
    assert contents(models) == contents(STAGE_REPOSITORY)


def test_a_front_reaches_a_dit_stage_that_the_ar_model_holds_and_its_picture_outlasts_a_drain(host):
    with serve(host, "--stages=ar", "--stages=dit", "--share-weights") as stages:
        assert not any("libtorch" in mapping.path for mapping in stages.stub("bagel_dit").memory_maps())
        assert_healthy(host, stages)
        with serve(host, f"--ar-url={stages.grpc}", f"--dit-url={stages.grpc}") as front:
            assert draw(host, front).file
            call = host.call(Call, front, "sse", PICTURE | {"num_inference_steps": 60}).wait_for("step")
            stages.process.terminate()
            assert call.result().file
            assert stages.process.wait(60) == 0
