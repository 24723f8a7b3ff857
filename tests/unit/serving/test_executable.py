"""What is started in the place of `tritonserver`, and what its Python finds."""

import site
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from triton_omni.runtime.run_folder import RunFolder
from triton_omni.serving.launcher import installation
from triton_omni.serving.launcher.installation import Installation, find_tritonserver, safe_from_forms
from triton_omni.serving.launcher.process import TritonProcess
from triton_omni.settings import Settings

BODY_BYTES = 100 << 20


@pytest.mark.parametrize("limit", [32 << 30, None])
def test_the_copy_has_small_stacks_where_addresses_are_limited(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(installation.address_space, "limit", lambda: limit)
    with safe_from_forms(find_tritonserver(tmp_path), tmp_path, BODY_BYTES) as (started, stack_bytes):
        assert b"application/x-www-form-urlencoded\0" not in started.program.read_bytes()
        assert (stack_bytes < BODY_BYTES) == bool(limit)


def test_a_start_asks_for_the_usage_once(monkeypatch):
    run = mock.Mock(return_value=SimpleNamespace(stdout=b"--model-repository", stderr=b""))
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(subprocess, "Popen", mock.Mock(side_effect=InterruptedError))
    with closing(RunFolder()) as folder, pytest.raises(InterruptedError):
        TritonProcess(Settings(), folder)
    assert [call.args[0][1:] for call in run.call_args_list] == [["--help"]]


def test_a_wrapper_script_gets_stacks_that_hold_a_body_twice(tmp_path):
    (script := tmp_path / "wrapper").write_text("#!/bin/sh\necho --model-repository\n")
    script.chmod(0o755)
    with safe_from_forms(Installation([str(script)], {}), tmp_path, BODY_BYTES) as (started, stack_bytes):
        assert started.program == script
        assert stack_bytes > 2 * BODY_BYTES


def test_so_does_a_server_whose_copy_does_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "_with_libraries", lambda *_: {})
    found = find_tritonserver(tmp_path)
    with safe_from_forms(found, tmp_path, BODY_BYTES) as (started, stack_bytes):
        assert (started.program, started.environment) == (Path(found.command[0]), found.environment)
        assert stack_bytes > 2 * BODY_BYTES


def test_an_isolated_python_is_given_our_packages_but_not_the_working_folder(tmp_path, monkeypatch):
    modules = {"working": "stray", "path": "numpy", "editable": "ours", "user": "theirs"}
    for folder, module in modules.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{module}.py").touch()
    (tmp_path / "user/editable.pth").write_text(str(tmp_path / "editable"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "working"), str(tmp_path / "path")])
    monkeypatch.setattr(site, "ENABLE_USER_SITE", True)
    monkeypatch.setattr(site, "USER_SITE", str(tmp_path / "user"))
    script = installation._our_search_path() + (
        "from importlib.util import find_spec\n"
        f"print(*(getattr(find_spec(name), 'origin', None) for name in {list(modules.values())}))"
    )
    monkeypatch.undo()
    found = subprocess.check_output([sys.executable, "-I", "-c", script], text=True)
    assert found.replace(f"{tmp_path}/", "") == "None path/numpy.py editable/ours.py user/theirs.py\n"
