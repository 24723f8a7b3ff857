"""A short run of the GRPO example, with the server that it starts by itself."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest
from PIL import Image

from tests.support.install import ROOT
from tests.support.server import wait_until

_ITERATIONS = 5


def _has_ended(group):
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return True
    return False


def test_a_short_run_raises_the_reward(tmp_path):
    flags = ["--seed=0", f"--iterations={_ITERATIONS}", "--learning-rate=8e-3"]
    command = [sys.executable, ROOT / "examples/grpo.py", *flags]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as example:
        try:
            output, _ = example.communicate(timeout=600)
            assert example.returncode == 0, output
            wait_until(lambda: _has_ended(example.pid), what="the end of the example's server")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(example.pid, signal.SIGTERM)

    rewards = [float(each) for each in re.findall(r": reward (\S+),", output)]
    distances = [float(each) for each in re.findall(r"log-prob distance (\S+)", output)]
    before, after = map(float, re.search(r"held-out reward: (\S+) before, (\S+) after", output).groups())
    assert len(rewards) == _ITERATIONS
    assert distances == pytest.approx([0] * _ITERATIONS, abs=1e-5)
    # Another CPU rounds differently, which can act like another seed. So the margins must hold for any seed.
    assert rewards[-1] > rewards[0] + 0.2, output
    assert after > before + 0.25, output
    with Image.open(tmp_path / "output/grpo.png") as plot:
        assert plot.format == "PNG"
