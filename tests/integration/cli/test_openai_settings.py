"""`--openai-port` and `--api-key` before any server runs."""

import os
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.support.server import free_port_flags, free_ports, run_command
from triton_omni.api.errors import SetupError
from triton_omni.cli.server import serve
from triton_omni.serving.launcher.supervisor import prepare
from triton_omni.settings import parse_settings
from triton_omni.settings.config_file import read_config_file


def test_a_busy_port_is_one_line_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"--openai-port={taken.getsockname()[1]}"
        run = run_command("serve", "--model=/no/such", busy, *free_port_flags())
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1
    assert "--openai-port" in line


def test_a_key_that_would_protect_nothing_is_refused():
    with pytest.raises(SetupError, match="--openai-port"):
        prepare(parse_settings({"api_key": "hunter2"}))


def test_a_config_file_may_be_a_pipe():
    run = run_command("serve", "--model=/no/such", "--config=/dev/stdin", input="api_key: hunter2")
    assert "api_key protects only --openai-port" in run.stderr


def test_an_empty_variable_does_not_leave_the_routes_open():
    env = {**os.environ, "TRITON_OMNI_API_KEY": ""}
    run = run_command("serve", "--model=/no/such", f"--openai-port={free_ports(1)[0]}", env=env)
    assert "TRITON_OMNI_API_KEY" in run.stderr


@pytest.mark.parametrize(
    ("line", "variable", "warns"),
    [("api_key:", None, True), ("api-key: #731", None, True), ("api_key:", "k", False), ("", None, False)],
)
def test_a_key_that_is_left_blank_in_the_file_is_pointed_out(tmp_path, line, variable, warns):
    (config := tmp_path / "config.yaml").write_text(f"model: /no/such\n{line}")
    ports = zip(("openai", "http", "grpc", "metrics"), free_ports(4), strict=True)
    flags = [f"--config={config}", *(f"--{name}-port={port}" for name, port in ports)]
    run = CliRunner().invoke(serve, flags, env={"TRITON_OMNI_API_KEY": variable})
    assert "/no/such" in str(run.exception)
    assert ("is empty, so OpenAI's routes ask for no key" in run.stderr) == warns


@pytest.mark.parametrize(
    "line",
    ["api_key: 731 731", "api_key: 731é", "api-key: [731]", 'api_key: "731', "api_key:731", "api_key: *731"],
)
def test_no_error_shows_the_key(tmp_path, line):
    (config := tmp_path / "config.yaml").write_text(line, "utf-8")
    with pytest.raises(SetupError) as caught:
        parse_settings(read_config_file(config))
    assert "731" not in str(caught.value).replace(str(config), "")


def test_a_repository_leaves_the_settings_out_and_says_so(small_checkpoint, tmp_path):
    flags = ("--openai-port=8080", "--api-key=hunter2")
    run = run_command("repository", "--model", small_checkpoint, "--out", tmp_path, *flags)
    assert run.returncode == 0
    assert "ignoring openai_port and api_key: " in run.stderr
    written = run.stdout + run.stderr + "".join(path.read_text() for path in tmp_path.glob("*/config.pbtxt"))
    assert "max_requests" in written
    assert "hunter2" not in written
    assert 'key: "openai_port"' not in written


def test_the_web_framework_is_not_imported_until_it_is_needed():
    check = "import sys, triton_omni.cli; print({'starlette', 'uvicorn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True, timeout=100) == "set()\n"
