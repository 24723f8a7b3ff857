"""Every command in the README, in order, from a fresh install. Only the port numbers are changed."""

import contextlib
import os
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

from tests.support import reference
from tests.support.hub import stand_in_hub
from tests.support.install import ROOT, copy_of_the_project, new_environment, shell
from tests.support.server import Server, free_ports
from triton_omni.tools.demo.scoring import picture_fault, text_fault


def readme_commands():
    for language, block in re.findall(r"```(\w*)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        if language == "python":
            yield shlex.join(["python", "-c", block])
        else:
            yield from (line.partition("  #")[0].strip() for line in block.splitlines())


COMMANDS = list(readme_commands())
CLONE, ACTIVATE = (next(each for each in COMMANDS if each.startswith(start)) for start in ("git ", ". "))


def start(command, environment):
    return Server(command=shlex.split(command.replace(" 8080", f" {free_ports(1)[0]}")), env=environment)


def test_the_commands_of_an_installed_copy(tmp_path):
    project, environment = copy_of_the_project(tmp_path / "project"), new_environment(tmp_path / "venv")
    printed, servers = {}, []
    with contextlib.ExitStack() as running:
        hub = stand_in_hub("ByteDance-Seed/BAGEL-7B-MoT", reference.CHECKPOINT, tmp_path / "cache")
        hub_environment, asked = running.enter_context(hub)
        environment = hub_environment | {k: v for k, v in environment.items() if not k.startswith("HF_")}
        for command in (
            command for command in COMMANDS if not command.startswith(("make ", CLONE, ACTIVATE))
        ):
            if command.startswith("triton-omni serve"):
                assert not asked, "the demo needs no network"
                servers.append(running.enter_context(start(command, environment)))
                continue
            local = command
            if servers:
                local = local.replace("127.0.0.1:8000", servers[-1].http).replace(
                    "127.0.0.1:8001", servers[-1].grpc
                )
            printed[command] = shell(local, project, environment)

    def output_of(part):
        return next(output for command, output in printed.items() if part in command)

    demo, real = servers
    assert ("a toy" in demo.log, "a toy" in real.log, bool(asked)) == (True, False, True)
    assert [server.process.returncode for server in servers] == [0, 0]
    for name, *figure in [
        ("circle", "red", "circle"),
        ("green", "green", "circle"),
        ("square", "green", "square"),
        ("blue", "blue", "square"),
    ]:
        with Image.open(project / f"{name}.png") as picture:
            assert picture_fault(picture, *figure) is None
    assert text_fault(output_of("--modality text"), "green") is None


def test_the_first_steps_lead_into_the_checkout_and_then_to_the_command(tmp_path):
    bare = {"PATH": os.defpath, "HOME": str(Path.home())}
    assert COMMANDS[:3] == [CLONE, "make demo", ACTIVATE]
    assert "Makefile" in shell(f"{CLONE.replace('URL', shlex.quote(str(ROOT)))} && ls", tmp_path, bare)
    assert "serve" in shell(f"{ACTIVATE} && triton-omni --help", ROOT, bare)


def check_demo(output):
    with (
        Image.open(Path(output.splitlines()[-1])) as sheet,
        Image.open(ROOT / "docs/images/demo.png") as shown,
    ):
        assert (sheet.format, sheet.width) == ("PNG", shown.width)


def check_perf(output):
    assert len(re.findall(r"^Concurrency: 4, throughput: [\d.]+ infer/sec", output, re.MULTILINE)) == 3
    assert re.findall(r"=== (.*):", output) == ["HTTP", "gRPC", "Streaming gRPC"]


CHECKS = {"make demo": check_demo, "make perf": check_perf}


def outside_make():
    return {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST_"))}


@pytest.mark.parametrize(
    "command", [each for each in COMMANDS if each.startswith("make ") and each != "make test"]
)
def test_a_make_target(command):
    """`make perf` is cut down to a few requests."""
    CHECKS[command](shell(command, ROOT, outside_make() | {"PERF_FLAGS": "--requests 8"}))


def test_make_test_reports_a_failure_and_fails(tmp_path):
    """It is given two tests of its own, or it would repeat a whole tier."""
    assert "make test" in COMMANDS
    (tests := tmp_path / "test_two.py").write_text(
        "def test_right(): pass\ndef test_wrong(): assert 1 == 2\n"
    )
    output = shell(f"! make test TESTS={shlex.quote(str(tests))}", ROOT, outside_make())
    assert "1 failed, 1 passed" in output


def test_make_runs_every_folder_of_tests():
    def folders_run_by(*targets):
        recipes = shell(f"make --dry-run {' '.join(targets)}", ROOT, outside_make())
        return set(re.findall(r"tests/(\w+)", " ".join(re.findall(r"-m pytest .*", recipes))))

    folders = {path.relative_to(ROOT).parts[1] for path in ROOT.glob("tests/*/**/test_*.py")}
    assert folders_run_by("test") == {"smoke", "integration", "unit"}
    assert folders_run_by("test", "test-system", "test-cluster") == folders - {"gpu"}  # gpu-check runs that
