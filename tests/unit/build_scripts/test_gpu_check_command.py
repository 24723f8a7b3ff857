"""How `make gpu-check` shares out its time and reports, and what the kit refuses."""

import json
import sys

import pytest

from build_scripts import gpu_kit
from build_scripts.gpu_check import __main__ as command
from build_scripts.gpu_check import kit
from build_scripts.gpu_check.report import Row

HANGS = [sys.executable, "-c", "import time; time.sleep(600)"]


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Each part takes the seconds given for it, on a clock of the test's own."""

    def run(seconds, *flags, status="ok"):
        clock, limits = [0.0], {}

        def run_part(arguments, log, limit_s, if_late):
            limits[name := arguments[-1]] = limit_s
            clock[0] += min(seconds[name], limit_s)
            yield Row(name, "", status=status if seconds[name] < limit_s else if_late)

        monkeypatch.setattr(command, "run_part", run_part)
        monkeypatch.setattr(command, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
        monkeypatch.setattr(sys, "argv", ["gpu-check", f"--out={tmp_path}", "--only", *seconds, *flags])
        with pytest.raises(SystemExit) as ended:
            command.main()
        return ended.value.code, limits, capsys.readouterr().out

    return run


def test_parts_without_time_are_no_passes_and_the_command_for_them_is_printed(run, tmp_path):
    status, limits, output = run({"served": 400, "tests": 1, "kernels": 30, "fused": 150, "plain": 1})
    assert (status, limits) == (3, {"served": 530, "kernels": 130, "fused": 100})
    assert output.endswith('make gpu-check GPU_CHECK_FLAGS="--only tests fused plain"\n')
    report = json.loads((tmp_path / "report.json").read_text())
    assert [rows[0]["status"] for rows in report.values()] == ["ok", "NO TIME", "ok", "NO TIME", "NO TIME"]


@pytest.mark.parametrize("seconds", [{"served": 999}, {"previews": 1, "kernels": 999, "fused": 1}])
def test_a_part_that_would_not_end_in_a_command_of_its_own_has_failed(run, seconds):
    status, limits, output = run(seconds)
    assert (status, list(limits)) == (1, list(seconds))
    assert output.endswith(f"FAILED: {max(seconds, key=seconds.get)}.\n")


def test_a_slow_host_gets_more_time_for_each_part_and_for_all(run):
    status, limits, _ = run({"kernels": 590, "served": 900, "plain": 1}, "--time-scale=3")
    assert (status, limits) == (0, {"kernels": 600, "served": 1000, "plain": 100})


def test_a_failed_row_fails_the_command(run):
    assert run({"kernels": 1, "plain": 1}, "--skip", "plain", status="FAILED")[:2] == (1, {"kernels": 200})


def test_a_real_part_is_stopped_when_the_commands_time_ends(tmp_path, monkeypatch):
    monkeypatch.setitem(command.PARTS, "kernels", 1)
    stopped, _ = command.run_in_time("kernels", HANGS, tmp_path / "log", 1, 1, first=False)
    assert (stopped.status, stopped.note.partition(";")[0]) == ("NO TIME", "stopped after 1 s")


def test_a_kit_that_is_too_large_beside_the_checkout_is_refused():
    assert gpu_kit.check_size(40 << 20, 24 << 20).startswith("the kit has 40.0 MiB and the checkout 24.0 MiB")
    with pytest.raises(SystemExit, match="1 bytes over the limit of 64 MiB"):
        gpu_kit.check_size(40 << 20, (24 << 20) + 1)


def test_a_kit_for_another_python_is_refused(tmp_path, monkeypatch):
    (tmp_path / kit.archive_name("3.9")).touch()
    monkeypatch.setattr(kit, "KIT", tmp_path)
    with pytest.raises(SystemExit, match=r"has no kit for Python 3\.\d+; run `make gpu-kit GPU_KIT_PYTHON=3"):
        kit.unpack()
