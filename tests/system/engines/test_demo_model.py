"""The bundled model through Triton with default settings."""

import re

import pytest

from tests.support.server import Server, run_command
from triton_omni import InvalidArgument
from triton_omni.bagel import demo
from triton_omni.tools.demo.scoring import SKILLS, score


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.mark.parametrize("skill", SKILLS)
def test_each_skill_is_right_at_least_95_times_in_100(server, skill):
    scored = score(server.client.generate, 20, seed=0, skills=[skill])[skill]
    assert scored.right >= 19, scored.faults


def test_bench_scores_every_skill_of_a_running_server(server):
    done = run_command("bench", "--quality", "--trials", 1, "--seed", 0, "--url", server.grpc)
    right = re.findall(r"^(\w+) +1 of 1 +100.0%$", done.stdout, re.MULTILINE)
    assert (done.returncode, tuple(right)) == (0, SKILLS), done.stdout + done.stderr


def test_the_log_and_the_refusal_of_a_larger_size_say_that_it_is_a_toy(server):
    with pytest.raises(InvalidArgument, match="at most 64") as refusal:
        server.client.generate("a red circle", width=1024)
    for text in (server.log, str(refusal.value)):
        assert demo.NOTICE in text
