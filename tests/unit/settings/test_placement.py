"""What each host runs, by its settings, and which settings contradict each other."""

import pytest

from tests.support import reference
from tests.support.server import run_command
from triton_omni import SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.rpc.cluster.handshake import identity, mismatch
from triton_omni.serving.launcher.repository import render
from triton_omni.settings import parse_settings
from triton_omni.settings.config_file import read_config_file

MOONCAKE = {"mooncake_master": "master:50051"}
FRONT = {"bagel", "bagel_coordinator", "bagel_postprocess", "bagel_preprocess", "bagel_stream"}


@pytest.mark.parametrize(
    ("values", "models"),
    [
        ({}, FRONT | {"bagel_ar", "bagel_dit"}),
        ({"stages": "dit"}, {"bagel_coordinator", "bagel_dit"}),
        ({"stages": ["ar", "dit"]}, {"bagel_coordinator", "bagel_ar", "bagel_dit"}),
        ({"dit_device": "cpu,cpu,cpu", "dit_parallel": 3}, FRONT | {"bagel_ar", "bagel_dit"}),
        ({"dit_device": "cuda:0,cuda:1,cuda:2,cuda:3", "dit_parallel": 2}, FRONT | {"bagel_ar"}),
        ({"stages": "dit", "dit_device": "cpu,cpu", "dit_parallel": 2}, {"bagel_coordinator", "bagel_dit"}),
        ({"dit_url": "a:1"}, FRONT | {"bagel_ar"}),
        ({"dit_url": ["a:1", "grpc://[::1]:2"], "stages": "coordinator,ar"}, FRONT | {"bagel_ar"}),
        ({"dit_url": "a:1", "stages": "ar"}, FRONT | {"bagel_ar"}),
        ({"ar_url": "b:1"}, FRONT | {"bagel_dit"}),
        ({"ar_url": "b:1", "dit_url": "a:1"}, FRONT),
    ],
)
def test_a_host_loads_only_its_own_models_even_over_an_earlier_repository(tmp_path, values, models):
    render(parse_settings({}), tmp_path)
    render(parse_settings(MOONCAKE | values), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == models


def test_the_bytecode_of_an_earlier_repository_goes(tmp_path):
    render(parse_settings({}), tmp_path)
    (cache := tmp_path / "bagel_ar/1/__pycache__").unlink()
    cache.mkdir()
    (cache / "model.cpython-311.pyc").touch()
    render(parse_settings({}), tmp_path)
    assert cache.is_file()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"stages": "dit"}, "shm cannot carry KV between hosts"),
        ({"ar_url": "a:1", "kv_store": "shm", **MOONCAKE}, "shm cannot carry KV between hosts"),
        ({"kv_store": "mooncake"}, "needs --mooncake-master"),
        ({"kv_store": "shm", **MOONCAKE}, "mooncake_master is set, but kv_store is only shm"),
        ({"mooncake_devices": "mlx5_0", **MOONCAKE}, "mooncake_protocol is not rdma"),
        ({"stages": "coordinator,ar"}, "nothing runs the DiT stage"),
        ({"stages": "dit", "dit_url": "a:1"}, "nothing runs the AR stage"),
        ({"stages": "ar,dit", "ar_url": "a:1"}, "ar_url places the one AR stage elsewhere"),
        ({"stages": "ar", "dit_device": "cpu"}, "does not run the DiT stage"),
        ({"ar_url": "a:1", "ar_device": "cpu"}, "does not run the AR stage"),
        ({"stages": "dit", "dit_device": ["cpu", "cpu"]}, "start one for each dit_device"),
        ({"dit_parallel": 2}, "dit_parallel is 2, but dit_device has 0; give --dit-device 2 times"),
        ({"dit_parallel": 2, "dit_device": "cpu,cpu,cpu"}, "dit_parallel is 2, but dit_device has 3"),
        ({"dit_parallel": 2, "dit_device": "cuda,cuda:0"}, "needs 2 different GPUs.* has cuda, cuda:0"),
        ({"dit_parallel": 2, "dit_device": "cpu,cpu,cuda:1,cpu"}, "or only cpu.* has cuda:1, cpu"),
        ({"dit_parallel": 0}, "dit_parallel is 0"),
        ({"stages": "dit", "openai_port": 8080}, "openai_port needs the coordinator"),
        ({"stages": "ar,vae"}, r"stages\[1\] is 'vae': must be 'coordinator', 'ar' or 'dit'"),
        ({"dit_url": "a"}, "must be HOST:PORT"),
        ({"dit_url": "a:65536"}, "must be HOST:PORT"),
        ({"ar_url": "http://a:8000"}, "must be HOST:PORT"),
    ],
)
def test_a_contradiction_is_named(values, message):
    with pytest.raises(SetupError, match=message):
        parse_settings(values)


@pytest.mark.parametrize("line", ["cluster_key: 731 731", "cluster-key: [731]", 'cluster_key: "731'])
def test_no_error_shows_the_cluster_key(tmp_path, line):
    (config := tmp_path / "config.yaml").write_text(line)
    with pytest.raises(SetupError) as caught:
        parse_settings(read_config_file(config))
    assert "731" not in str(caught.value).replace(str(config), "")


def test_a_repository_leaves_the_cluster_key_out_and_refuses_local_replicas(tmp_path):
    flags = "--stages=dit", "--mooncake-master=master:1", "--cluster-key=hunter2"
    run = run_command("repository", "--out", tmp_path, *flags)
    written = run.stdout + run.stderr + "".join(path.read_text() for path in tmp_path.glob("*/config.pbtxt"))
    assert "master:1" in written
    assert "TRITON_OMNI_CLUSTER_KEY" in run.stderr
    assert "hunter2" not in written
    refused = run_command("repository", "--out", tmp_path, "--dit-device=cpu,cpu")
    assert "only serve runs replicas" in refused.stderr


@pytest.mark.parametrize(
    ("stage", "values", "difference"),
    [
        ("dit", {"quantize": "int8"}, "dtype ('bfloat16+int8' on the stage, 'bfloat16' on the front)"),
        ("ar", {"ar_engine": "trtllm"}, "ar_engine ('trtllm' on the stage, 'pytorch' on the front)"),
        ("ar", {"kv_cache_tokens": 64}, "kv_cache_tokens"),
        ("dit", {"ar_engine": "trtllm", "kv_cache_tokens": 64}, None),
    ],
)
def test_a_stage_must_agree_with_its_front_on_what_concerns_it(stage, values, difference):
    checkpoint = Checkpoint(reference.CHECKPOINT)
    front, ours = (identity(stage, checkpoint, parse_settings(each)) for each in ({}, values))
    assert difference in mismatch(ours, front) if difference else mismatch(ours, front) is None
    assert "'0.0.0' on the front" in mismatch(ours, front | {"version": "0.0.0"})
