"""What can be checked of the images without building one. `make image-test` does the rest."""

import inspect
import os
import re
import runpy
import subprocess
from importlib import metadata

import pytest
import yaml
from packaging.requirements import Requirement

from tests.support.install import ROOT
from triton_omni import Client
from triton_omni.cli import _commands
from triton_omni.settings import Settings

DOCKER = ROOT / "docker"
LISTS = runpy.run_path(str(DOCKER / "requirements.py"))
DECLARED = [line for line in metadata.requires("triton-omni") if "extra ==" not in line]

# The GPU base: versions that it has, or the oldest and newest that TensorRT-LLM and transformers allow.
BASE = {"torch": "2.10.0a0+nv25.12", "tensorrt": "10.14.1.48", "tensorrt-llm": "1.2.1", "numpy": "1.26.4"}
ALLOWED = {
    "huggingface-hub": ["0.34.0", "0.36.0"],
    "onnx": ["1.18.0", "1.19.1"],
    "pydantic": ["2.9.1"],
    "starlette": ["0.49.1", "0.50.0"],
    "tokenizers": ["0.22.0", "0.23.0"],
}


def test_our_ranges_admit_the_gpu_bases_versions():
    ranges = {requirement.name: requirement.specifier for requirement in map(Requirement, DECLARED)}
    versions = [*BASE.items(), *((name, version) for name in ALLOWED for version in ALLOWED[name])]
    for name, version in versions:
        assert name not in ranges or ranges[name].contains(version, prereleases=True), name


@pytest.mark.parametrize(
    ("has_server", "left_out"), [(True, {"torch", "numpy", "nvidia-pytriton"}), (False, {"torch"})]
)
def test_pip_is_not_asked_for_what_the_base_brings(has_server, left_out):
    asked = {Requirement(line).name for line in LISTS["requirements"](DECLARED, BASE, has_server)}
    assert {Requirement(line).name for line in DECLARED} - asked == left_out


def test_openai_is_upgraded_only_for_tensorrt_llm():
    def asked(installed):
        lines = LISTS["requirements"](DECLARED, installed, True)
        return [each.specifier for each in map(Requirement, lines) if each.name == "openai"]

    (versions,) = asked(BASE)
    assert "1.107.3" not in versions and "2.54.0" in versions
    assert asked({"torch": BASE["torch"]}) == []
    # Constraints bind what pip is asked for, so the base's own copy must not become one.
    assert "openai" not in " ".join(LISTS["constraints"]({**BASE, "openai": "1.107.3"}, ["openai"]))
    exec(re.search(r'"(from openai\..*)"', (DOCKER / "install.sh").read_text())[1])


@pytest.mark.parametrize("installed", [{}, {"torch": "2.1.0"}])
def test_a_base_without_a_usable_torch_stops_the_build(installed):
    with pytest.raises(SystemExit, match="the base image must have torch"):
        LISTS["requirements"](DECLARED, installed, True)


def test_pip_may_not_disturb_the_base():
    needs = ["Starlette[full]<0.51", "click<8", "click>=8.1; extra == 'cli'", "absent<2", "not a requirement"]
    lines = LISTS["constraints"]({**BASE, "starlette": "0.50.0", "click": "8.2"}, needs)
    assert set(lines) == {"starlette<0.51", *(f"{name}=={version}" for name, version in BASE.items())}


def test_tensorrt_llms_pin_does_not_keep_our_llguidance_out():
    lines = LISTS["constraints"]({**BASE, "llguidance": "0.7.29"}, ["llguidance==0.7.29"])
    assert not any("llguidance" in line for line in lines)


def enter(tmp_path, *arguments, **environment):
    """Run the entry point with `echo` in the place of triton-omni."""
    (tmp_path / "triton-omni").write_text('#!/bin/sh\necho "triton-omni $*"\n')
    (tmp_path / "triton-omni").chmod(0o755)
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    command = ["bash", DOCKER / "entrypoint.sh", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        (["serve"], "triton-omni serve --host 0.0.0.0"),
        (["--model", "m"], "triton-omni serve --host 0.0.0.0 --model m"),
        (["echo", "other"], "other"),
        *(([name, "-x"], f"triton-omni {name} -x") for name in _commands.commands if name != "serve"),
    ],
)
def test_the_entry_point_takes_commands_flags_and_programs(tmp_path, arguments, result):
    assert enter(tmp_path, *arguments).stdout.strip() == result


def test_the_gpu_image_needs_a_model(tmp_path):
    assert "ENV REQUIRE_MODEL=1" in (DOCKER / "Dockerfile.gpu").read_text()
    refused = enter(tmp_path, "serve", "--", "--model-control-mode=none", REQUIRE_MODEL="1")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "needs --model" in refused.stderr
    for flags in (["--model", "m"], ["--model=m"], ["--help"]):
        assert enter(tmp_path, "serve", *flags, REQUIRE_MODEL="1").returncode == 0


@pytest.mark.parametrize("absent", [[], ["nvcc"], ["c++", "ninja"]])
def test_the_gpu_images_build_names_the_compilers_that_flashinfer_would_miss(tmp_path, absent):
    (tools := tmp_path / "bin").mkdir()
    for name in {"nvcc", "c++", "ninja"} - set(absent):
        (tools / name).touch(0o755)
    step = re.search(r"^RUN (for tool .*?done)$", (DOCKER / "Dockerfile.gpu").read_text(), re.M | re.S)[1]
    environment = {"PATH": tools, "CUDA_HOME": tmp_path}
    done = subprocess.run(
        ["/bin/sh", "-c", step], env=environment, capture_output=True, text=True, check=True
    )
    assert re.findall(r"lacks \S*?([\w+]+),", done.stderr) == absent


def test_the_images_differ_only_in_their_base():
    def ending(name):
        text = re.sub(r"^#.*\n|--start-period=\S+", "", (DOCKER / name).read_text(), flags=re.M)
        return text[text.index("COPY ") :]

    assert ending("Dockerfile.gpu") == ending("Dockerfile.cpu")


@pytest.mark.parametrize("name", ["demo", "bagel"])
def test_compose_keeps_ports_private_and_waits_for_the_drain(name):
    service = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"][name]
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    assert 60 * int(service["stop_grace_period"].removesuffix("m")) >= Settings().drain_timeout_s + 30
    assert service["shm_size"].endswith("gb")


def test_every_documented_way_in_reaches_the_port_that_the_client_uses():
    address = inspect.signature(Client).parameters["url"].default
    page = (ROOT / "docs/deployment.md").read_text().replace("\\\n", " ")
    published = re.findall(r"docker run .* -p .*", page)
    assert published and all(f"-p {address}:{Settings().grpc_port} " in line for line in published)
    assert f" -L {address.partition(':')[2]}:127.0.0.1:{Settings().grpc_port} " in page
