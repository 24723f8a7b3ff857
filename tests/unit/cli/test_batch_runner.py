"""When a batch gives up on a full server. The client is a stand-in whose patience has run out."""

import threading
from types import SimpleNamespace

import pytest

from triton_omni import Overloaded, Result
from triton_omni.api.request import Request
from triton_omni.cli.batch.lines import Line
from triton_omni.cli.batch.runner import run_lines

LINES = [Line(number, Request(text_input=text), (), {}, "") for number, text in enumerate("ab", 1)]


def test_a_line_that_the_batchs_other_lines_crowd_out_goes_on_waiting():
    b_is_waiting, a_is_answered = threading.Event(), threading.Event()

    def generate(text_input, images, mask):
        if text_input == "a":
            assert b_is_waiting.wait(30)
        elif not b_is_waiting.is_set():
            b_is_waiting.set()
            assert a_is_answered.wait(30)
            raise Overloaded("full")
        return Result.of((text_input,), [], {})

    outcomes = run_lines(SimpleNamespace(generate=generate), LINES, 2)
    assert next(outcomes)[1].text == "a"
    a_is_answered.set()
    assert [outcome.text for _, outcome in outcomes] == ["b"]


def test_a_server_that_answers_no_line_ends_the_run():
    def generate(**_):
        raise Overloaded("full")

    with pytest.raises(Overloaded):
        next(run_lines(SimpleNamespace(generate=generate), LINES, 1))
