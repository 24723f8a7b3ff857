"""The bundled server corrupts tensors under numpy 2 while it says that it is ready, so it must not start."""

import os
import subprocess

import pytest

from tests.support.foreign_python import foreign_python
from tests.support.server import START_S, Ports, free_port_flags
from triton_omni.serving.launcher.installation import find_tritonserver
from triton_omni.serving.launcher.repository import render, triton_flags
from triton_omni.settings import parse_settings

REFUSAL = "but this Triton's Python backend was built for numpy 1"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return foreign_python(tmp_path_factory.mktemp("numpy-2"), ["triton-omni", "grpcio"])


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=START_S, **options)


def test_serve_refuses_in_one_line(python):
    done = run(python, "-m", "triton_omni", "serve", *free_port_flags())
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith("triton-omni: error: numpy is 2."), REFUSAL in line) == (
        1,
        True,
        True,
    )


def test_doctor_says_so(python):
    done = run(python, "-m", "triton_omni", "doctor", "--no-requests")
    (line,) = [line for line in done.stdout.splitlines() if line.startswith("BROKEN")]
    assert (done.returncode, line.split()[1], REFUSAL in line) == (1, "tritonserver", True)


def test_a_rendered_repository_does_not_load(python, tmp_path):
    settings, triton = parse_settings(Ports.free().as_settings()), find_tritonserver(tmp_path)
    render(settings, tmp_path / "models")
    environment = {**triton.environment, "PATH": f"{python.parent}:{os.environ['PATH']}"}
    done = run(*triton.command, *triton_flags(settings, tmp_path / "models"), env=environment)
    assert done.returncode == 1
    assert REFUSAL in done.stdout + done.stderr
