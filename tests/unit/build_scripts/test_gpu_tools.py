"""That `make gpu-check` and `make gpu-budget` can fail."""

import os
import subprocess
import sys

from build_scripts.gpu_check.__main__ import run_part
from build_scripts.gpu_check.parts import correctness
from build_scripts.gpu_check.report import Row, against

ONE_ROW = """print('{"name": "first", "value": 1}', flush=True); """


def test_a_part_that_crashes_keeps_its_rows_and_is_named(tmp_path):
    command = [sys.executable, "-c", ONE_ROW + "raise MemoryError('no room')"]
    first, last = run_part(command, tmp_path / "log", 60)
    assert (first, last.status) == (Row("first", 1), "FAILED")
    assert "exit status 1: MemoryError: no room" in last.note


def test_a_part_that_hangs_is_stopped(tmp_path):
    *_, last = run_part([sys.executable, "-c", "import time; time.sleep(600)"], tmp_path / "log", 1)
    assert (last.status, last.note.partition(";")[0]) == ("FAILED", "stopped after 1 s")


def test_a_failing_test_gets_a_row(tmp_path):
    (tmp_path / "test_two.py").write_text("def test_right(): pass\ndef test_wrong(): assert 1 == 2\n")
    rows = [(row.name, row.value, row.status) for row in correctness.tests(str(tmp_path))]
    assert rows == [("test_wrong", "", "FAILED"), ("Tests", "1 passed, 1 failed, 0 skipped", "FAILED")]


def test_targets_are_judged_in_their_direction():
    assert [against("", value, "s", 2).status for value in (1, 3)] == ["ok", "missed"]
    assert [against("", value, "", 2, at_least=True).status for value in (1, 3)] == ["missed", "ok"]


OVER_BUDGET = """
from dataclasses import replace
from build_scripts.gpu_budget import __main__ as budget

budget._ARCHITECTURES = ()
budget.BAGEL_7B = replace(budget.BAGEL_7B, transformer=replace(budget.BAGEL_7B.transformer, layers=1))
budget.FUSED = replace(budget.FUSED, paged_attention=budget.PLAIN.paged_attention)
budget.main()
"""


def test_a_decoding_step_that_copies_kv_is_over_budget():
    command, environment = [sys.executable, "-c", OVER_BUDGET], {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200, check=False)
    exceeded = [line.split(",")[0].strip() for line in done.stdout.splitlines() if line.endswith("EXCEEDED")]
    assert (done.returncode, exceeded) == (1, ["KV copied"]), done.stderr
