"""The command line: settings, start-up failures, `generate`, and a repository under a plain tritonserver."""

import base64
import os
import shlex
import shutil
import socket
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
from PIL import Image

from tests.integration.bagel.test_checkpoint import without
from tests.support import reference, routes, small
from tests.support.server import PlainTriton, Ports, assert_one_line, free_port_flags, free_ports, run_command
from triton_omni import SetupError
from triton_omni.api.request import Request
from triton_omni.cli.options import read_settings
from triton_omni.serving.launcher.installation import find_tritonserver


def serve(*flags):
    return run_command("serve", *free_port_flags(), *flags)


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--model", "/no/such/folder"], "'/no/such/folder' is neither a folder nor a Hugging Face id"),
        (["--model", reference.FOLDER], "has no ema.safetensors"),
        (["--dtype", "int4"], "dtype is 'int4': must be 'bfloat16' or 'float32'"),
        (["--kv-store-bytes", "900TB"], "but /dev/shm has only"),
        (["--ar-engine", "trtllm"], "needs TensorRT-LLM 1.2, which cannot be imported"),
        (["--dit-url", "127.0.0.1:9"], "shm cannot carry KV between hosts"),
    ],
)
def test_a_wrong_setting_is_one_line(flags, text):
    assert_one_line(serve("--model", reference.CHECKPOINT, *flags), text)


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert_one_line(
            serve("--grpc-port", port), f"127.0.0.1:{port}: Address already in use; change --grpc-port"
        )


def test_a_fault_that_only_a_stage_finds_is_one_line(tmp_path):
    folder = shutil.copytree(reference.CHECKPOINT, tmp_path / "模型")
    without("llm2vae.bias")(folder)
    assert_one_line(serve("--model", folder), "模型: llm2vae.bias is missing")


def test_a_missing_libpython_is_named_before_triton_can_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    with pytest.raises(SetupError, match=r"libpython3\.\d+\.so\.1\.0 is not in .*--enable-shared"):
        find_tritonserver(tmp_path)


def test_an_installed_tritonserver_is_preferred(tmp_path, monkeypatch):
    (tmp_path / "tritonserver").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert find_tritonserver(tmp_path).command == [str(tmp_path / "tritonserver")]


def test_health_fails_where_nothing_listens():
    assert_one_line(run_command("health", "--url", f"127.0.0.1:{free_ports(1)[0]}"), "Connection refused")


CONFIG = (
    "# mine\ndtype: float32\nmax-requests: 5\nasync_scheduling: false\nkv_store_bytes: 1GiB\nmodel: 模型\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_config_file_is_read_as_any_editor_saves_it_and_flags_win(tmp_path, encoding, line_end):
    (path := tmp_path / "serve.yaml").write_bytes(CONFIG.replace("\n", line_end).encode(encoding))
    settings = read_settings(path, {"max_requests": "7", "dtype": None})
    assert (settings.dtype, settings.max_requests, settings.model) == ("float32", 7, "模型")
    assert (settings.async_scheduling, settings.kv_store_bytes) == (False, 2**30)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_request: 5", "'max_request' is not a known setting; did you mean max_requests"),
        ("max_request:", "'max_request' is not a known setting"),
        ("max_requests: 1\nmax-requests: 2", "sets 'max_requests' more than once"),
        ("max_requests: yes", "max_requests is True: must be a number"),
        ("- a list", "must hold lines of `key: value`"),
        ("a: [", "is not valid YAML"),
    ],
)
def test_a_wrong_config_file_is_named(tmp_path, content, message):
    (path := tmp_path / "serve.yaml").write_text(content)
    with pytest.raises(SetupError, match=message):
        read_settings(path, {})


def test_generate_passes_every_kind_of_flag_and_shows_progress(small_server, small_pipeline, tmp_path):
    sources = [tmp_path / "first.jpg", tmp_path / "second one.png"]
    for seed, path in enumerate(sources):
        small.noise_image(seed).save(path)
    flags = "--seed 3 --think --max-tokens 5 --cfg-interval 0.2 0.9 --num-inference-steps 4 --return-latent"
    flags += " --noise-level 0.7 --sde-window 1 1"
    images = [f"--image={path}" for path in sources]
    done = run_command(
        "generate", "é", *images, *flags.split(), "--url", small_server.grpc, "-o", tmp_path / "out.webp"
    )
    expected = small_pipeline.generate(
        "é",
        sources,
        seed=3,
        think=True,
        max_tokens=5,
        cfg_interval=(0.2, 0.9),
        num_inference_steps=4,
        return_latent=True,
        noise_level=0.7,
        sde_window=(1, 1),
    )
    with np.load(tmp_path / "out.webp.npz") as saved:
        assert all(np.array_equal(saved[name], each) for name, each in expected.trajectory._asdict().items())
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == expected.text.splitlines()
    assert "3/3" in done.stderr
    with Image.open(tmp_path / "out.webp") as picture:
        assert picture.format == "WEBP"
    assert np.load(tmp_path / "out.webp.npy").tolist() == expected.latent.tolist()


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--seed", "soon"], "invalid_argument: seed is 'soon'"),
        (["--image", "/no/such.png"], "cannot read /no/such.png"),
        (["--image", __file__], "must be a PNG, JPEG or WebP"),
        (["-o", "/no/such/out.png"], "cannot write /no/such/out.png"),
        (["-o", "out.gif"], "end it in .png"),
        (["--kv-transfer-token", "a b"], "invalid_argument: kv_transfer_token is 'a b'"),
    ],
)
def test_generate_refuses_in_one_line(small_server, flags, text):
    assert_one_line(run_command("generate", "a cat", "--url", small_server.http, *flags), text)


@pytest.mark.parametrize("model", ["bagel", "bagel_stream", "bagel_preprocess"])
def test_the_models_declare_every_input(small_server, model):
    with tritonclient.grpc.InferenceServerClient(small_server.grpc) as client:
        inputs = client.get_model_config(model).config.input
    assert {tensor.name for tensor in inputs} == {"images", "mask", *Request.model_fields}
    assert [tensor.name for tensor in inputs if not tensor.optional] == ["text_input"]


def test_a_repository_path_that_would_hang_triton_is_refused(tmp_path):
    done = run_command("repository", "--model", reference.CHECKPOINT, "--out", tmp_path / "my models")
    assert_one_line(done, "without spaces")


def test_a_written_repository_works_under_a_plain_tritonserver(small_checkpoint, small_pipeline, tmp_path):
    ports = Ports.free()
    settings = ["--model", small_checkpoint, "--dtype", "float32", "--max-steps", 9, *ports.as_flags()]
    written = run_command("repository", "--out", tmp_path / "models", *settings)
    assert written.returncode == 0, written.stderr

    request = {
        "text_input": "a cat",
        "images": [small.as_file(small.noise_image())],
        "seed": 1,
        "num_inference_steps": 3,
    }
    with PlainTriton(tmp_path, ports, *shlex.split(written.stdout)) as server:
        assert run_command("health", "--url", server.grpc).returncode == 0
        streamed, (_, whole) = routes.generate_stream(server, request)[-1], routes.generate(server, request)
        _, refused = routes.generate(server, request | {"num_inference_steps": 10})
        opened = [path.readlink() for path in Path(f"/proc/{server.stub('bagel_ar').pid}/fd").iterdir()]
        (store,) = (path for path in opened if path.match("/dev/shm/triton-omni-*"))
    assert base64.b64decode(whole["image"]) == small_pipeline.generate(**request).image_bytes
    assert streamed["image"] == whole["image"]
    assert "max_steps, is 9" in refused["error"]
    assert server.process.returncode == 0
    assert not store.exists()
